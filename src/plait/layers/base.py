"""What every layer has in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from plait.cache.spec import CacheArray
from plait.kernels.interface import Kernels
from plait.kernels.layout import Layout
from plait.layers.shards import Alone, Pooled, Shards, Team
from plait.layers.sparse import Sparse


class Step(NamedTuple):
    """What a forward pass needs besides its input."""

    kernels: Kernels
    layout: Layout
    sparse: Sparse | None
    replays: list[Callable[[Layout], Tensor]]
    """The recurrent kernels of a step with drafts, to run again once acceptance is known."""
    team: Team = Alone()
    """The ranks that have the other parts of each layer."""
    pooled: Pooled | None = None

    def recur(self, kernel: Callable[[Layout], Tensor]) -> Tensor:
        """The kernel's inputs must stay as they are for the rest of the step."""
        if self.layout.width > 1:
            self.replays.append(kernel)
        return kernel(self.layout)


Quantization = Literal["block-scaled FP8", "per-tensor FP8", "NVFP4"]
"""Only the first can be run. The others can be sized."""


class Projection(Protocol):
    """Holds matrices that a checkpoint may store in fewer bits."""

    def quantize(self, kind: Quantization, chosen: dict[str, bool]) -> None:
        """`chosen` has an entry for each matrix, by its full name, in the order of `weights()`."""


@dataclass(frozen=True)
class Weight:
    """Where one tensor of a checkpoint goes. `target` is a view of the layer's own memory."""

    target: Tensor
    convert: Callable[[Tensor], Tensor] | None = None
    """Applied in float32."""
    dummy_mean: float = 0.0
    """What random weights are centred on, so that activations keep a realistic size."""
    dummy_std: float = 0.02
    stored_shape: tuple[int, ...] | None = None
    """Needed only where `convert` changes the shape."""
    projection: Projection | None = None
    kept: Mapping[int, Tensor] = field(default_factory=dict)
    """By axis of the stored tensor: the only indices to read, in their order. Before `convert`."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape or tuple(self.target.shape)


def prefixed(prefix: str, weights: dict[str, Weight]) -> dict[str, Weight]:
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def prefixed_arrays(prefix: str, arrays: list[CacheArray]) -> list[CacheArray]:
    return [replace(array, name=f"{prefix}.{array.name}") for array in arrays]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def placeholder(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    """A weight with no memory yet, so that a model can be sized without being loaded."""
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class Layer(nn.Module):
    """Maps normalised hidden states [tokens, width] to an update of the residual stream."""

    def __init__(self) -> None:
        super().__init__()
        self.cache: dict[str, Tensor] = {}
        """The pool behind each of `cache_arrays`, by name, with the slot as first axis."""

    def cache_arrays(self) -> list[CacheArray]:
        return []

    def bind_cache(self, name: str, pools: Mapping[str, Tensor]) -> None:
        """`name` is this layer's own, which prefixes its arrays in `pools`."""
        self.cache = {array.name: pools[f"{name}.{array.name}"] for array in self.cache_arrays()}

    def shard(self, shards: Shards) -> None:
        """Keep one rank's part, before any memory is taken. The ranks' outputs then add up."""
        raise NotImplementedError

    def weights(self) -> dict[str, Weight]:
        """By their usual names in a checkpoint, relative to this layer."""
        raise NotImplementedError

    def forward(self, x: Tensor, step: Step) -> Tensor:
        raise NotImplementedError
