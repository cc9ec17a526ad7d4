"""The contract of each kernel. The `reference` and `gpu` packages both fulfil it.

Activations may be strided views whose last axis is dense. Pool arrays have the slot as their
first axis. Free slots and the unwritten end of a page may hold anything, NaN included.
Small weights (norm gains, decay rates, rotation tables) are float32.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from plait.kernels.layout import Layout

FP8_MAX = 448.0
FP8_BLOCK = 128
"""The side of the square block of FP8 weights that shares a scale in a checkpoint."""
PACKED_RUN = 32
LOG_ROOM = 8
"""With more logged tokens, reading them would cost more than the writes of state that they save."""


class KvPages(NamedTuple):
    """Each is [slots, page size, KV heads, size]. 8-bit pages saturate."""

    keys: Tensor
    values: Tensor


class HeadNorms(NamedTuple):
    query_gain: Tensor
    key_gain: Tensor
    eps: float


class IndexPages(NamedTuple):
    """An index over groups of neighbouring tokens. Each is [slots, tokens or groups, size].

    The first two are kept because a group may be finished in any later step, or be finished anew
    after a rejected draft.
    """

    inputs: Tensor
    """Each token's key, as projected."""
    rotations: Tensor
    """Those of each group's first token."""
    keys: Tensor
    """For each whole group: the mean of its inputs, normalised and rotated."""

    @property
    def group_tokens(self) -> int:
        return self.inputs.shape[1] // self.keys.shape[1]


class StreamUpdate(NamedTuple):
    """Adds `2 * sigmoid(gate / streams) * values` to each residual stream."""

    values: Tensor
    gates: Tensor
    """[tokens, streams]"""


class NgramHashes(NamedTuple):
    """A head's row is `offset + hash % size`. The first heads have 2-grams, the next 3-grams, ...

    A hash is the xor of each token's id times its multiplier, in int64. Tokens before the start,
    or before an earlier `separator`, count as that separator.
    """

    multipliers: Tensor
    """The newest token's first."""
    sizes: Tensor
    offsets: Tensor
    heads: range
    """Those whose rows this rank has, from `first_row` on."""
    first_row: int
    separator: int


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


class StateLog(NamedTuple):
    """For each row, the latest tokens that its stored state lacks. Position p is entry p % tokens.

    Each entry adds `weight * value * key` to the state. The decays add up from the stored state's
    position. A rejected draft's entry is never read, and so needs no undoing.
    """

    keys: Tensor
    """[rows, key heads, tokens, size], as they came."""
    values: Tensor
    """[rows, value heads, tokens, size]. The delta rule's are its corrections."""
    decays: Tensor
    """[rows, value heads, tokens, 1 or key size] in float32: the sums of log decays."""
    weights: Tensor
    """[rows, value heads, tokens] in float32."""

    @property
    def room(self) -> int:
        """No more entries than this outlast a step, so that the next one's have places too."""
        return max(LOG_ROOM, self.keys.shape[-2] // 2)

    @staticmethod
    def room_for(width: int) -> int:
        """Its `room`, if a decode has at most `width` tokens."""
        return max(LOG_ROOM, width)

    @staticmethod
    def tokens_for(width: int) -> int:
        """Its length: that room, and one decode."""
        return StateLog.room_for(width) + width


Encoding = Literal["dense", "fp8", "int4", "nvfp4"]


class Matrix(Protocol):
    """Weights of `shape`: [outputs, inputs], or [experts, outputs, inputs]. All are contiguous.

    | encoding | `values` | `scaling`, with the same leading axes |
    |---|---|---|
    | dense | in the model's dtype | |
    | fp8 | E4M3 | float32 scales: for each output or `FP8_BLOCK` of them, and each `group` |
    | int4 | packed | scales for each output and `group`; zeros likewise, or None if all are 8 |
    | nvfp4 | packed E2M1 | E4M3 scales for each output and `group`; float32 ones for each output |

    Packed values are int32, four to a run of `PACKED_RUN` inputs. A run's input number
    `8 * pair + 2 * word + half` is nibble `4 * half + pair` of its `word`. One mask then frees two
    neighbours, and they are in the thread that the tensor cores take them from. Their scales and
    zeros are [words, outputs, groups in a word of four bytes], the least that can be read ahead.
    """

    shape: tuple[int, ...]
    quantized_input: bool
    """Whether it multiplies activations that were rounded as `Quantized` says."""

    @property
    def encoding(self) -> Encoding: ...

    @property
    def values(self) -> Tensor: ...

    @property
    def scaling(self) -> tuple[Tensor | None, Tensor | None]: ...

    @property
    def group(self) -> int:
        """Inputs that share a scale."""

    def dequantized(self, dtype: torch.dtype, expert: int | tuple[()] = ()) -> Tensor:
        """[outputs, inputs]."""


class Quantized(NamedTuple):
    """Activations in FP8. Each `FP8_BLOCK` inputs of a token are scaled to reach `FP8_MAX`."""

    values: Tensor
    scales: Tensor
    """[blocks, tokens] in float32, with aligned rows."""
    dtype: torch.dtype
    """The model's."""
    original: Tensor | None = None


Activations = Tensor | Quantized
"""[tokens, width]. With `quantize`, a kernel may return FP8, which saves the next matmul a pass."""


def unquantized(x: Activations) -> Tensor:
    """For the output of `rms_norm`, which keeps both forms."""
    original = x.original if isinstance(x, Quantized) else x
    assert original is not None
    return original


class Routing(NamedTuple):
    """Experts compete only within the `kept_groups` groups whose best two score highest."""

    top_k: int
    normalise: bool = True
    """Whether a token's shares sum to one, before `scale`."""
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    shared: Literal["plain", "gated"] | None = None
    """Also picks the shared expert, stored last. Its share is 1, or the next logit's sigmoid."""


class Choices(NamedTuple):
    """Each is [tokens, top_k], best first: int32 and float32."""

    experts: Tensor
    shares: Tensor
    elsewhere: int = 0
    """The number of experts on other ranks. They all get the id after the last local expert's."""


class Kernels(Protocol):
    def rms_norm(
        self,
        x: Tensor,
        gain: Tensor,
        eps: float,
        update: Tensor | None = None,
        quantize: bool = False,
    ) -> Activations:
        """Add `update` to `x` [tokens, width] in place, and return the sum normalised."""

    def gated_rms_norm(
        self,
        x: Tensor,
        gate: Tensor,
        gain: Tensor,
        eps: float,
        gate_first: bool = False,
        quantize: bool = False,
        sigmoid: bool = False,
    ) -> Activations:
        """Normalise each head of `x` [tokens, heads, size], and multiply by `silu(gate)`.

        With `sigmoid`, that takes the place of `silu`. `gain` is [size] or [heads, size]. The
        result has the heads side by side.
        """

    def norm_streams(
        self, x: Tensor, gain: Tensor | None, eps: float, update: StreamUpdate | None = None
    ) -> Tensor:
        """Add `update` to `x` [tokens, streams, width] in place, and return each stream normalised.

        `gain` is [streams, width]. Without it, `x` itself is returned.
        """

    def mix_streams(self, normed: Tensor, low: Tensor, up: Tensor) -> Tensor:
        """The mean of the streams, each number weighed by `sigmoid(up @ silu(low / streams))`."""

    def embed_ngrams(
        self,
        recent: Tensor,
        hashes: NgramHashes,
        table: Tensor,
        scale: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """Each head's row of `table`, side by side, with zeros for the heads of other ranks.

        `recent` is [tokens, n] in float32: one more than each id, newest first, or 0 before the
        start. `table` may be in pinned host memory. With a `scale`, it is FP8.
        """

    def gate_ngrams(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_gain: Tensor,
        out_gain: Tensor,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        """`value` [tokens, width], gated for each stream; and the same normalised.

        A gate is the sigmoid of the signed root of `query . normalised key / sqrt(width)`.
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
        scales: tuple[float, float] = (1.0, 1.0),
    ) -> Tensor:
        """Normalise and rotate [tokens, heads, size]. Store keys and values; return queries.

        `rotations` is [positions, rotated size]: the cosines, then the sines. The rotated size
        may be 0, and values have a size of their own, which may be 0 too. 8-bit pages get keys
        and values divided by `scales`.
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
        [tokens, count] in int32. A token with fewer than `count` positions has them first.
        """

    def index_groups(
        self,
        query: Tensor,
        key: Tensor,
        norms: HeadNorms,
        rotations: Tensor,
        pages: IndexPages,
        layout: Layout,
    ) -> Tensor:
        """Add `key` [tokens, size] to the index. Return the queries, normalised and rotated."""

    def choose_groups(self, query: Tensor, pages: IndexPages, count: int, layout: Layout) -> Tensor:
        """For each token, the whole groups up to it with the best sum of `relu(query . key)`.

        The result is [tokens, count] in int32, ascending. Of equal scores, the earliest win.
        A token with no more than `count` whole groups gets 0 to `count - 1`.
        """

    def attend_to_groups(
        self,
        query: Tensor,
        pages: KvPages,
        scale: float,
        gate: Tensor,
        layout: Layout,
        chosen: Tensor,
        group_tokens: int,
    ) -> Tensor:
        """`paged_attention` over a token's `chosen` groups, and what follows its last whole one."""

    def causal_conv(
        self,
        x: Tensor,
        taps: Tensor,
        states: Tensor,
        log: Tensor | None,
        layout: Layout,
        bias: Tensor | None = None,
        silu: bool = True,
    ) -> Tensor:
        """Depthwise convolution of `x` [tokens, channels] by `taps` [width, channels].

        `states` is [slots, width - 1, channels]: the latest inputs, oldest first.

        Drafts need a `log`: [rows, tokens, channels], with the input at position p in entry
        p % tokens, and room for a state and a decode. A decode then writes its state only if due.
        """

    def gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        gates: DeltaGates,
        states: Tensor,
        log: StateLog,
        layout: Layout,
    ) -> Tensor:
        """Queries and keys come unnormalised, and each serves a run of value heads.

        `states` is [slots, value heads, value size, key size]. A decode's state is its target with
        its `log`, to which it adds its tokens.
        """

    def channel_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        gates: DeltaGates,
        states: Tensor,
        log: StateLog,
        layout: Layout,
    ) -> Tensor:
        """The gated delta rule with a decay for each key channel.

        Every head has its own keys. `gates.decay` is shaped as `key`, and `gates.bias` as a token.
        """

    def selective_scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        gates: ScanGates,
        states: Tensor,
        log: StateLog,
        layout: Layout,
    ) -> Tensor:
        """Mamba2's recurrence, whose C, B and x are shaped as the delta rule's three inputs."""

    def open_logs(
        self, bases: Tensor, rows: Tensor, starts: Tensor, room: int, layout: Layout
    ) -> Tensor:
        """Returns the `log_spans` of the decodes, and moves the `bases` of those that are due.

        `bases` has the position of each row's stored state. A decode is due if it would leave
        more than `room` tokens in its log.
        """

    def write_back(
        self, slot: Tensor, offsets: Tensor, logs: StateLog, bases: Tensor, row: int, length: int
    ) -> None:
        """Advance every layer's state, at its offset in `slot`, to position `length`.

        `logs` have the layer as one more axis, in front.
        """

    def write_back_inputs(
        self, slot: Tensor, offsets: Tensor, logs: Tensor, bases: Tensor, row: int, length: int,
        kept: int,
    ) -> None:  # fmt: skip
        """The same for convolutions, whose states have `kept` inputs."""

    def linear(
        self,
        x: Activations,
        matrices: Sequence[Matrix],
        bias: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Project `x` by each of `matrices`, side by side. `out` rules out a bias."""

    def gated_linear(self, x: Activations, matrix: Matrix, quantize: bool = False) -> Activations:
        """`silu_gate` of `linear`."""

    def route(self, logits: Tensor, count: int, bias: Tensor | None, routing: Routing) -> Choices:
        """Choose among the experts of the first `count` logits.

        Scores are a softmax; or, given a `bias` that sways only the ranking, sigmoids.
        """

    def expert_mlp(
        self, x: Activations, choices: Choices, up: Matrix, down: Matrix, hits: Tensor
    ) -> Tensor:
        """The sum of each token's experts by their shares. Adds 1 to `hits` for each one used.

        If `up` has twice the outputs that `down` takes, they go through `silu_gate`, and
        otherwise through a squared ReLU.
        """

    def raise_floors(
        self,
        scores: Tensor,
        floors: Tensor,
        rows: Tensor,
        limits: Tensor,
        temperatures: Tensor | None,
    ) -> None:
        """Raise the floor of each of `rows` until the scores above it weigh less than its limit.

        A score weighs 1; or with `temperatures`, its probability among those that reach the floor.
        The floor ends at a score. `floors` and `temperatures` have an entry for every row.
        """

    def pick_tokens(
        self, logits: Tensor, temperatures: Tensor, floors: Tensor, keys: Tensor
    ) -> Tensor:
        """Sample among the logits at or above each row's floor. Temperature 0 takes the largest.

        The draw is a pure function of the row's two int32 `keys`, whatever else is in the batch.
        Returns int32 [2, rows]: the tokens, and 1 for each row that has a NaN or +inf. Such a
        row's token is arbitrary, but in the vocabulary.
        """
