"""The contract of each kernel. The `reference` and `gpu` packages both fulfil it.

Activations may be strided views whose last axis is dense. Pool arrays have the slot as their
first axis. Free slots and the unwritten end of a page may hold anything, NaN included.
Small weights (norm gains, decay rates, rotation tables) are float32.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from plait.kernels.layout import Layout


class KvPages(NamedTuple):
    """Each is [slots, page size, KV heads, head size]."""

    keys: Tensor
    values: Tensor


class HeadNorms(NamedTuple):
    query_gain: Tensor
    key_gain: Tensor
    eps: float


class DeltaGates(NamedTuple):
    """A token's log decay is `-rate * softplus(decay + bias)`; it writes `sigmoid(write)`."""

    decay: Tensor
    write: Tensor
    rate: Tensor
    bias: Tensor


class Kernels(Protocol):
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
        """Add `update` to `x` [tokens, width] in place, and return the sum normalised."""

    def gated_rms_norm(self, x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
        """Normalise each head of `x` [tokens, heads, size], then multiply by `silu(gate)`."""

    def silu_gate(self, x: Tensor) -> Tensor:
        """`silu` of the first half of each row, times the second half."""

    def rotate_and_store(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        norms: HeadNorms | None,
        rotations: Tensor,
        pages: KvPages,
        layout: Layout,
    ) -> Tensor:
        """Normalise and rotate [tokens, heads, size]. Store keys and values; return queries.

        `rotations` is [positions, rotated size]: the cosines, then the sines.
        """

    def paged_attention(
        self, query: Tensor, pages: KvPages, scale: float, gate: Tensor | None, layout: Layout
    ) -> Tensor:
        """Causal attention over stored tokens, this step's included, times `sigmoid(gate)`."""

    def causal_conv(self, x: Tensor, taps: Tensor, states: Tensor, layout: Layout) -> Tensor:
        """Depthwise convolution of `x` [tokens, channels] by `taps` [width, channels], then `silu`.

        `states` is [slots, width - 1, channels]: the latest inputs, oldest first.
        """

    def gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        gates: DeltaGates,
        states: Tensor,
        layout: Layout,
    ) -> Tensor:
        """Queries and keys come unnormalised, and each serves a run of value heads.

        `states` is [slots, value heads, value size, key size].
        """

    def pick_tokens(
        self, logits: Tensor, temperatures: Tensor, floors: Tensor, keys: Tensor
    ) -> Tensor:
        """Sample among the logits at or above each row's floor. Temperature 0 takes the largest.

        The draw is a pure function of the row's two int32 `keys`, whatever else is in the batch.
        """
