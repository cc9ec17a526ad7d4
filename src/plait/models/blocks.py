"""Residual blocks, and a stack of them."""

from torch import Tensor, nn

from plait.layers.base import Layer, Step, Weight, prefixed
from plait.layers.norm import RmsNorm


class Block(nn.Module):
    """`x + layer(norm(x))`. The two names are those of the parts in a checkpoint."""

    def __init__(self, norm_name: str, norm: RmsNorm, name: str, layer: Layer) -> None:
        super().__init__()
        self.norm_name, self.norm = norm_name, norm
        self.name, self.layer = name, layer

    def weights(self) -> dict[str, Weight]:
        norm = prefixed(self.norm_name, self.norm.weights())
        return norm | prefixed(self.name, self.layer.weights())


class Stack(nn.Module):
    """Blocks, then a norm."""

    def __init__(self, blocks: list[Block], norm_name: str, norm: RmsNorm) -> None:
        super().__init__()
        self.blocks, self.norm_name, self.norm = blocks, norm_name, norm
        # Registers the blocks' weights; `blocks` itself keeps their type.
        self._registered = nn.ModuleList(blocks)

    def weights(self) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        for block in self.blocks:
            weights |= block.weights()
        return weights | prefixed(self.norm_name, self.norm.weights())

    def forward(self, x: Tensor, step: Step) -> Tensor:
        """Overwrites `x`."""
        update = None
        for block in self.blocks:
            update = block.layer(block.norm(x, step, update), step)
        return self.norm(x, step, update)
