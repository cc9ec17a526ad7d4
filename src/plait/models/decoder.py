"""The decoder that every family shares: embedding, residual blocks, final norm, output head."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plait.cache.spec import CacheArray
from plait.layers.base import LoggedLayer, Step, prefixed_arrays
from plait.layers.conv import CausalConv
from plait.layers.kv_scales import KvScales
from plait.layers.linear import Linear
from plait.layers.moe import Moe
from plait.layers.ngram_table import NgramTable
from plait.layers.rope import Rope
from plait.layers.shards import Communicator, Shards, indices
from plait.models.blocks import Block, Stack
from plait.models.mtp import Head
from plait.models.vision import VisionTower
from plait.sizes import ceil_div
from plait.weights.formats.base import Matrix
from plait.weights.formats.dense import DenseMatrix
from plait.weights.formats.int4 import Int4Matrix, four_bit_copy
from plait.weights.targets import Targets, Weight


@dataclass(frozen=True)
class Dtypes:
    model: torch.dtype
    state: str
    kv: str
    fp8_activations: bool = False
    """Whether to quantize activations to FP8 where the checkpoint asks for that."""


class Decoder(nn.Module):
    """Built without memory. `allocate`, then fill `weights()`, then `bind_cache`."""

    def __init__(
        self,
        vocab_size: int,
        stack: Stack,
        rope: Rope,
        dtype: torch.dtype,
        *,
        tied_head: bool,
    ) -> None:
        super().__init__()
        self.table = DenseMatrix((vocab_size, stack.width), dtype)
        self.own_head = None if tied_head else Linear(stack.width, {"lm_head": vocab_size}, dtype)
        self.vocab_size, self._own_tokens = vocab_size, range(vocab_size)
        self.is_first = self.is_last = True
        """Whether this is the first and the last stage of its pipeline."""
        self.stack, self.rope = stack, rope
        self.mtp: Head | None = None
        self.make_mtp: Callable[[], Head] | None = None
        """Set by a family whose checkpoints may have an MTP head."""
        self.draft_head: Int4Matrix | None = None
        """A small copy of the output head, for drafts. Fill it once the weights are in."""
        self.vision: VisionTower | None = None
        self.embedding_multiplier = 1.0
        self.unused: tuple[str, ...] = ()
        """Like `Family.unused`, for prefixes that depend on the config."""

    @property
    def embedding(self) -> Tensor:
        return self.table.values

    @property
    def stream_width(self) -> int:
        """Of the hidden states that pass between blocks."""
        return self.stack.streams * self.stack.width

    @property
    def head(self) -> Matrix:
        return self.table if self.own_head is None else self.own_head.matrices[0]

    @property
    def blocks(self) -> list[Block]:
        return self.stack.blocks + (self.mtp.stack.blocks if self.mtp else [])

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.parameters())

    @property
    def host_tables(self) -> list[NgramTable]:
        return [module for module in self.modules() if isinstance(module, NgramTable)]

    @property
    def host_bytes(self) -> int:
        """Weights that stay in the host's memory, and are no part of `weight_bytes`."""
        return sum(table.values.nbytes for table in self.host_tables)

    @property
    def vision_bytes(self) -> int:
        """The part of `weight_bytes` that only images read."""
        return sum(weight.nbytes for weight in self.vision.parameters()) if self.vision else 0

    @property
    def num_layers(self) -> int:
        return len({block.layer_index for block in self.stack.blocks})

    def keep(self, layers: Collection[int], shards: Shards, *, first: bool, last: bool) -> None:
        """Become one rank's part. Only the `first` stage embeds, and only the `last` has heads."""
        self.stack.keep(layers, last=last)
        self.is_first, self.is_last, self.mtp = first, last, self.mtp if last else None
        self.vision = self.vision if first else None
        for block in self.blocks:
            if shards.tensor.count > 1:
                block.layer.shard(shards)
            elif shards.experts.count > 1:
                for mixture in block.layer.modules():
                    if isinstance(mixture, Moe):
                        mixture.shard(shards)
        each = ceil_div(self.vocab_size, shards.tensor.count)
        self._own_tokens = own = self._own_tokens[shards.tensor.rank * each :][:each]
        embeds = first or (last and bool(self.own_head is None or self.mtp))
        width, dtype = self.embedding.shape[1], self.embedding.dtype
        self.table = DenseMatrix((len(own) * embeds, width), dtype)
        if self.own_head is not None:
            self.own_head.keep_outputs([own if last else range(0)])
        if self.draft_head is not None:
            self.draft_head = four_bit_copy(self.head, dtype) if last else None

    def allocate(self, device: torch.device, max_seq_len: int) -> None:
        for mixture in [module for module in self.modules() if isinstance(module, Moe)]:
            mixture.fuse()
        # `to_empty` would do, but `empty_like` on a meta tensor imports sympy.
        self._apply(lambda meta: torch.empty(meta.shape, dtype=meta.dtype, device=device))
        self.rope.build(max_seq_len, device)
        for block in self.blocks:
            block.layer.prepare(device)

    def release(self) -> None:
        self.to_empty(device="meta")
        for table in self.host_tables:
            table.release()
        for module in self.modules():
            if isinstance(module, LoggedLayer):
                vars(module).pop("log", None)
            elif isinstance(module, CausalConv):
                module.log = None

    def weights(self) -> Targets:
        # Random layers make all hidden states alike, and routers would then pick the same few
        # experts. A large random embedding keeps tokens apart, unless it is also the head.
        spread = 0.02 if self.own_head is None else 16.0
        kept = {0: indices([self._own_tokens])} if len(self._own_tokens) < self.vocab_size else {}
        weights = Targets()
        if len(self.embedding):
            weights["model.embed_tokens.weight"] = Weight(
                self.embedding, dummy_std=spread, kept=kept
            )
        weights |= self.stack.weights() | (self.mtp.weights() if self.mtp else {})
        weights |= self.own_head.weights() if self.own_head and self.is_last else {}
        # Last, so that the other random weights are the same with a tower and without.
        return weights | (self.vision.weights() if self.vision else {})

    def cache_arrays(self) -> tuple[CacheArray, ...]:
        return tuple(
            array
            for block in self.blocks
            for array in prefixed_arrays(block.name, block.layer.cache_arrays())
        )

    def bind_cache(self, pools: Mapping[str, Tensor]) -> None:
        for block in self.blocks:
            block.layer.bind_cache(block.name, pools)
        for module in self.modules():
            if isinstance(module, KvScales):
                module.fetch()

    def forward(
        self, tokens: Tensor, step: Step, given: Iterable[tuple[int, Tensor]] = ()
    ) -> Tensor:
        """The final hidden states, or those that the next stage goes on from.

        Each of `given` is a first token, and the embeddings to use from there in place of its own.
        """
        x = self._embedded(tokens, step.comm)
        for first, embeddings in given:
            x[first : first + len(embeddings)] = embeddings
        return self.stack(x, step)

    def mtp_forward(self, following: Tensor, hidden: Tensor, step: Step) -> Tensor:
        """Predict the hidden states of the `following` tokens from those of the tokens before."""
        assert self.mtp is not None
        return self.mtp(self._embedded(following, step.comm), hidden, step)

    def mtp_store(self, following: Tensor, hidden: Tensor, step: Step) -> None:
        assert self.mtp is not None
        self.mtp.store(self._embedded(following, step.comm), hidden, step)

    def logits(self, hidden: Tensor, step: Step, out: Tensor | None = None) -> Tensor:
        return self._logits(self.head, self.stack.read_out(hidden, step), step, out)

    def draft_logits(self, hidden: Tensor, step: Step) -> Tensor:
        assert self.mtp is not None
        hidden = self.mtp.stack.read_out(hidden, step)
        return self._logits(self.draft_head or self.head, hidden, step, None)

    def _logits(self, head: Matrix, hidden: Tensor, step: Step, out: Tensor | None) -> Tensor:
        if step.comm.size == 1:
            return step.kernels.linear(hidden, [head], out=out)
        missing = ceil_div(self.vocab_size, step.comm.size) - head.shape[0]
        own = F.pad(step.kernels.linear(hidden, [head]), (0, missing))
        whole = step.comm.all_gather(own)[:, : self.vocab_size]
        return whole.contiguous() if out is None else out.copy_(whole)

    def _embedded(self, tokens: Tensor, comm: Communicator) -> Tensor:
        if comm.size == 1:
            x = F.embedding(tokens, self.embedding)
        else:
            local = tokens - self._own_tokens.start
            rows = local.clamp(0, len(self.embedding) - 1)
            x = comm.all_reduce(F.embedding(rows, self.embedding).mul_((rows == local)[:, None]))
        return x if self.embedding_multiplier == 1 else x.mul_(self.embedding_multiplier)
