"""The contract of each kernel. The `reference`, `cpu` and `gpu` packages all fulfil it.

Activations may be strided views whose last axis is dense. Pool arrays have the slot as their
first axis. Free slots and the unwritten end of a page may hold anything, NaN included.
Small weights (norm gains, decay rates, rotation tables) are float32.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from plait.kernels.layout import Layout

FP8_MAX = 448.0
FP8_BLOCK = 128
"""A checkpoint has one scale for each square of this many 8-bit weights a side."""


class KvPages(NamedTuple):
    """Each is [slots, page size, KV heads, size]. 8-bit pages have no scale, and saturate."""

    keys: Tensor
    values: Tensor


class HeadNorms(NamedTuple):
    query_gain: Tensor
    key_gain: Tensor
    eps: float


class Skipping(NamedTuple):
    """Skip-softmax (arXiv 2512.12087), with a factor for each kind of sequence.

    A tile of context is left out if, for each query of a block, its largest weight is below
    `min(1, factor / context length)` times the largest so far.
    """

    prefill: float
    decode: float
    tiles: Tensor
    """Two int64 counters to add to: tiles seen, and tiles skipped."""


class Selection(NamedTuple):
    """A decode past `dense_tokens` sees `num_groups` runs of `group_tokens`: its own, and the best.

    A run's score is the sum, over dimensions, of the largest `probe * key` among its tokens.
    """

    probes: Tensor
    """[decodes, KV heads, size], in float32."""
    dense_tokens: int
    group_tokens: int
    num_groups: int


class DeltaGates(NamedTuple):
    """A token's log decay is `-rate * softplus(decay + bias)`; it writes `sigmoid(write)`."""

    decay: Tensor
    write: Tensor
    rate: Tensor
    bias: Tensor


class ScanGates(NamedTuple):
    """A token's time step is `softplus(time + bias)`, kept within the two limits.

    It decays the state by `exp(-rate * step)` and writes `step * value`. `skip * value` goes
    straight to the output.
    """

    time: Tensor
    rate: Tensor
    bias: Tensor
    skip: Tensor
    min_step: float
    max_step: float


class Matrices(NamedTuple):
    """`values` is [..., outputs, inputs]. 8-bit ones have float32 `scales` with the same axes.

    A scale covers `FP8_BLOCK` inputs, and either one output or `FP8_BLOCK` of them.
    """

    values: Tensor
    scales: Tensor | None = None

    @property
    def outputs_per_scale(self) -> int:
        each_own = self.scales is None or self.scales.shape[-2] == self.values.shape[-2]
        return 1 if each_own else FP8_BLOCK


class Routing(NamedTuple):
    """Experts compete only within the `kept_groups` groups whose best two score highest."""

    top_k: int
    normalise: bool = True
    """Whether a token's shares sum to one, before `scale`."""
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1


class Choices(NamedTuple):
    """Each is [tokens, top_k], best first: int32 and float32."""

    experts: Tensor
    shares: Tensor
    elsewhere: int = 0
    """How many experts other ranks have. One past the last here means those, and adds nothing."""


class Kernels(Protocol):
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
        """Add `update` to `x` [tokens, width] in place, and return the sum normalised."""

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, gain: Tensor, eps: float, gate_first: bool = False
    ) -> Tensor:
        """Normalise each head of `x` [tokens, heads, size], and multiply by `silu(gate)`.

        `gain` is [size] or [heads, size].
        """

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

        `rotations` is [positions, rotated size]: the cosines, then the sines. The rotated size
        may be 0, and values have a size of their own, which may be 0 too.
        """

    def paged_attention(
        self,
        query: Tensor,
        pages: KvPages,
        scale: float,
        gate: Tensor | None,
        layout: Layout,
        sparsity: Skipping | Selection | None = None,
    ) -> Tensor:
        """Causal attention over stored tokens, this step's included, times `sigmoid(gate)`."""

    def latent_attention(
        self,
        query: Tensor,
        latent_query: Tensor,
        pages: KvPages,
        scale: float,
        layout: Layout,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Causal attention with one KV head, whose values are also part of its keys.

        A score is `query . key + latent_query . value`. A token sees only those that
        `choose_tokens` has `chosen` for it.
        """

    def choose_tokens(
        self, query: Tensor, shares: Tensor, keys: Tensor, count: int, layout: Layout
    ) -> Tensor:
        """For each token, the positions up to its own with the best `shares . relu(query . key)`.

        `query` is [tokens, heads, size], and `keys` are pages with one head. The result is
        [tokens, count] in int32. Where there are fewer positions, those come first.
        """

    def causal_conv(
        self,
        x: Tensor,
        taps: Tensor,
        states: Tensor,
        layout: Layout,
        bias: Tensor | None = None,
        silu: bool = True,
    ) -> Tensor:
        """Depthwise convolution of `x` [tokens, channels] by `taps` [width, channels].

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

    def selective_scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        gates: ScanGates,
        states: Tensor,
        layout: Layout,
    ) -> Tensor:
        """Mamba2's recurrence, whose C, B and x are shaped as the delta rule's three inputs."""

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Project `x` [tokens, inputs] by `weight` [outputs, inputs]. `out` rules out a bias."""

    def gated_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """`silu_gate` of `linear`."""

    def fp8_linear(self, x: Tensor, matrix: Matrices) -> Tensor:
        """Project `x` [tokens, inputs], which keeps its own precision, by one 8-bit matrix."""

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> Choices:
        """Scores are a softmax; or, given a `bias` that sways only the ranking, sigmoids."""

    def expert_mlp(
        self, x: Tensor, choices: Choices, up: Matrices, down: Matrices, hits: Tensor
    ) -> Tensor:
        """The sum of each token's experts by their shares. Adds 1 to `hits` for each one used.

        Matrices are [experts, parts, outputs, inputs]. If `up` has two parts they go through
        `silu_gate`; if it has one, through a squared ReLU.
        """

    def pick_tokens(
        self, logits: Tensor, temperatures: Tensor, floors: Tensor, keys: Tensor
    ) -> Tensor:
        """Sample among the logits at or above each row's floor. Temperature 0 takes the largest.

        The draw is a pure function of the row's two int32 `keys`, whatever else is in the batch.
        """
