"""What every layer has in common."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from plait.cache.spec import CacheArray
from plait.kernels.interface import Activations, Kernels, StateLog
from plait.kernels.layout import Layout
from plait.layers.shards import Communicator, DpGather, Shards, SingleRank
from plait.layers.sparse import Sparse
from plait.weights.targets import Targets


class Step(NamedTuple):
    """What a forward pass needs besides its input."""

    kernels: Kernels
    layout: Layout
    sparse: Sparse | None
    comm: Communicator = SingleRank()
    """The tensor-parallel ranks."""
    dp_gather: DpGather | None = None
    tokens: Tensor | None = None
    """Each token's id, in every stage of a pipeline."""


def prefixed_arrays(prefix: str, arrays: list[CacheArray]) -> list[CacheArray]:
    return [replace(array, name=f"{prefix}.{array.name}") for array in arrays]


class Layer(nn.Module):
    """Maps normalised hidden states [tokens, width] to an update of the residual stream."""

    project: nn.Module
    """The `Linear` that reads the input. A layer without it overrides `quantized_input`."""

    def __init__(self) -> None:
        super().__init__()
        self.cache: dict[str, Tensor] = {}
        """The pool behind each of `cache_arrays`, by name, with the slot as first axis."""

    @property
    def quantized_input(self) -> bool:
        """Whether the preceding norm should also quantize its output to FP8."""
        return bool(self.project.quantized_input)

    def cache_arrays(self) -> list[CacheArray]:
        return []

    def bind_cache(self, name: str, pools: Mapping[str, Tensor]) -> None:
        """`name` is this layer's own, which prefixes its arrays in `pools`."""
        self.cache = {array.name: pools[f"{name}.{array.name}"] for array in self.cache_arrays()}

    def shard(self, shards: Shards) -> None:
        """Keep one rank's part, before any memory is taken. The ranks' outputs then add up."""
        raise NotImplementedError

    def prepare(self, device: torch.device) -> None:
        """Once its parameters have memory: set up whatever no checkpoint gives."""

    def weights(self) -> Targets:
        """By their usual names in a checkpoint, relative to this layer."""
        raise NotImplementedError

    def store(self, x: Activations, step: Step) -> None:
        """Write to the cache what `forward` would."""
        self.forward(x, step)

    def forward(self, x: Activations, step: Step) -> Tensor:
        raise NotImplementedError


class LoggedLayer(Layer):
    """Decodes write its first cache array, "recurrent", back only now and then."""

    log: StateLog

    @property
    def log_sizes(self) -> tuple[int, int, int, int, int]:
        """Key heads, value heads, the size of each, and the decays of a head."""
        raise NotImplementedError
