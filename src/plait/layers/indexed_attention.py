"""Qwen4's attention, in which a small index picks the groups of tokens that each query sees."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from plait.cache.spec import CacheArray, Kind
from plait.kernels.interface import Activations, HeadNorms, IndexPages, KvPages
from plait.layers.attention import Attention
from plait.layers.base import Step
from plait.layers.linear import Linear
from plait.layers.norm import RmsNorm
from plait.layers.rope import Rope
from plait.weights.targets import Targets, prefixed


@dataclass(frozen=True)
class GroupIndexShape:
    heads: int
    size: int
    group_tokens: int
    num_groups: int
    """How many a query picks. It also sees the tokens after the last whole group."""


class GroupIndex(nn.Module):
    """Every rank has the whole of it, so that all pick alike. Its pages are never FP8."""

    def __init__(
        self,
        width: int,
        shape: GroupIndexShape,
        rope: Rope,
        norm: Callable[[int], RmsNorm],
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.shape, self.rope = shape, rope
        self.project = Linear(width, {"index_qk_proj": (shape.heads + 1) * shape.size}, dtype)
        self.query_norm, self.key_norm = norm(shape.size), norm(shape.size)
        # Pages are declared by the token, so a group's row is spread over its tokens.
        group, kept = shape.group_tokens, str(dtype).removeprefix("torch.")
        rows = (shape.size, 1), (rope.rotations.shape[1], group), (shape.size, group)
        self.arrays = [
            CacheArray(f"index_{name}", Kind.PAGE, (size // tokens,), kept, group_tokens=tokens)
            for name, (size, tokens) in zip(IndexPages._fields, rows, strict=True)
        ]

    def bind(self, pools: list[Tensor]) -> None:
        inputs, *by_group = pools
        group = self.shape.group_tokens
        self.pages = IndexPages(
            inputs, *(pool.view(len(pool), -1, group * pool.shape[2]) for pool in by_group)
        )

    def weights(self) -> Targets:
        weights = self.project.weights() | prefixed("q_layernorm", self.query_norm.weights())
        return weights | prefixed("k_layernorm", self.key_norm.weights())

    def forward(self, x: Activations, step: Step) -> Tensor:
        """Adds the step's tokens to the index, and returns their queries."""
        layout, heads = step.layout, self.project(x, step).unflatten(1, (-1, self.shape.size))
        norms = HeadNorms(self.query_norm.gain, self.key_norm.gain, self.key_norm.eps)
        rotations = self.rope.rotations if layout.rotations is None else layout.rotations
        query, key = heads[:, :-1], heads[:, -1]
        return step.kernels.index_groups(query, key, norms, rotations, self.pages, layout)


class IndexedAttention(Attention):
    def __init__(self, index: GroupIndex, *shape: Any, **variant: Any) -> None:
        super().__init__(*shape, gated=True, **variant)
        self.index = index

    def cache_arrays(self) -> list[CacheArray]:
        return [*super().cache_arrays(), *self.index.arrays]

    def bind_cache(self, name: str, pools: Mapping[str, Tensor]) -> None:
        super().bind_cache(name, pools)
        self.index.bind([self.cache.pop(array.name) for array in self.index.arrays])

    def weights(self) -> Targets:
        return super().weights() | prefixed("indexer", self.index.weights())

    def unread_bytes(self, length: float) -> float:
        """Of this layer's pages, by a decode whose context has `length` tokens."""
        shape, (keys, values, *_, index_keys) = self.index.shape, self.cache_arrays()
        seen = min(length, shape.num_groups * shape.group_tokens)
        read = seen * (keys.num_bytes + values.num_bytes)
        read += length * index_keys.num_bytes * (length > seen)
        return length * sum(array.num_bytes for array in self.cache_arrays()) - read

    def store(self, x: Activations, step: Step) -> None:
        super().store(x, step)
        self.index(x, step)

    def forward(self, x: Activations, step: Step) -> Tensor:
        index, kernels, layout = self.index, step.kernels, step.layout
        probes, group, count = index(x, step), index.shape.group_tokens, index.shape.num_groups
        if layout.longest // group <= count:
            return super().forward(x, step)
        chosen = kernels.choose_groups(probes, index.pages, count, layout)
        (query, gate, _), scales = self._store(x, step), self.kv_scales
        assert gate is not None
        pages, scale = KvPages(**self.cache), self.scale * scales.keys
        mixed = kernels.attend_to_groups(query, pages, scale, gate, layout, chosen, group)
        mixed = mixed if scales.values == 1 else mixed.mul_(scales.values)
        return self.out(mixed.flatten(1), step)
