"""The mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plait.errors import CheckpointError
from plait.kernels.interface import Choices, Matrices, Routing
from plait.layers.base import Layer, Quantization, Step, Weight, placeholder, prefixed
from plait.layers.linear import Linear
from plait.layers.mlp import Mlp, up_names
from plait.layers.quantized import fp8_weights, quantized_placeholders
from plait.layers.shards import Shards


class ExpertLinear(nn.Module):
    """The same projections of every expert, in one tensor."""

    def __init__(
        self, count: int, in_size: int, names: list[str], out_size: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.names, self.shape = names, (count, len(names), out_size, in_size)
        self.values = placeholder(*self.shape, dtype=dtype)
        self.scales: Tensor | None = None
        self.experts = range(count)

    @property
    def matrices(self) -> Matrices:
        return Matrices(self.values, self.scales)

    def quantize(self, kind: Quantization, chosen: dict[str, bool]) -> None:
        if not all(chosen.values()):
            raise CheckpointError(
                f"quantization_config exempts {min(chosen, key=chosen.__getitem__)} but not the "
                "other experts of its layer. Supported: all of them or none."
            )
        self.values, self.scales = quantized_placeholders(kind, self.shape, scale_each_output=False)

    def keep(self, experts: range) -> None:
        def fewer(whole: Tensor) -> nn.Parameter:
            return placeholder(len(experts), *whole.shape[1:], dtype=whole.dtype)

        self.experts, self.shape = experts, (len(experts), *self.shape[1:])
        self.values, self.scales = (
            fewer(self.values),
            None if self.scales is None else fewer(self.scales),
        )

    def weights(self) -> dict[str, Weight]:
        names = [f"{expert}.{name}" for expert in self.experts for name in self.names]
        matrices = zip(names, self.values.flatten(0, 1), strict=True)
        if self.scales is None:
            return {f"{name}.weight": Weight(values, projection=self) for name, values in matrices}
        weights: dict[str, Weight] = {}
        for (name, values), scales in zip(matrices, self.scales.flatten(0, 1), strict=True):
            weights |= fp8_weights(name, Weight(values), Weight(scales))
        return weights


@dataclass(frozen=True)
class ExpertShape:
    count: int
    inner: int
    gated: bool = True
    latent: int | None = None
    """The experts' own width, if they sit between a pair of projections."""


class Moe(Layer):
    """Routed experts, plus a `shared` one that every token takes, perhaps through a gate."""

    def __init__(
        self,
        width: int,
        shape: ExpertShape,
        routing: Routing,
        dtype: torch.dtype,
        *,
        sigmoid: bool = False,
        shared: Mlp | None = None,
        shared_gate: bool = False,
    ) -> None:
        super().__init__()
        self.routing, self.shared = routing, shared
        self.router = placeholder(shape.count, width, dtype=torch.float32 if sigmoid else dtype)
        self.rank_bias = placeholder(shape.count) if sigmoid else None
        self.shared_gate = placeholder(1, width, dtype=dtype) if shared_gate else None
        own = shape.latent or width
        self.up = ExpertLinear(shape.count, own, up_names(shape.gated), shape.inner, dtype)
        self.down = ExpertLinear(shape.count, shape.inner, ["down_proj"], own, dtype)
        self.narrow = Linear(width, {"fc1_latent_proj": own}, dtype) if shape.latent else None
        self.widen = Linear(own, {"fc2_latent_proj": width}, dtype) if shape.latent else None
        self.hits = nn.Buffer(torch.empty(shape.count, dtype=torch.int32, device="meta"))
        """For each expert, the steps that read it since this was last zeroed."""

    @property
    def expert_bytes(self) -> int:
        weights = *self.up.parameters(), *self.down.parameters()
        return sum(weight.nbytes for weight in weights) // len(self.hits)

    def shard(self, shards: Shards) -> None:
        own = shards.experts.span(len(self.hits), "experts")
        self.up.keep(own)
        self.down.keep(own)
        self.hits = nn.Buffer(self.hits[: len(own)].clone())
        if self.shared and shards.tensor.count > 1:
            self.shared.shard(shards)

    def weights(self) -> dict[str, Weight]:
        weights = {"gate.weight": Weight(self.router)}
        weights |= prefixed("experts", self.up.weights() | self.down.weights())
        if self.rank_bias is not None:
            weights["gate.e_score_correction_bias"] = Weight(self.rank_bias, dummy_std=0.0)
        if self.narrow and self.widen:
            weights |= self.narrow.weights() | self.widen.weights()
        if self.shared:
            name = "shared_experts" if self.shared_gate is None else "shared_expert"
            weights |= prefixed(name, self.shared.weights())
        if self.shared_gate is not None:
            weights["shared_expert_gate.weight"] = Weight(self.shared_gate)
        return weights

    def forward(self, x: Tensor, step: Step) -> Tensor:
        out = self.routed(x, step)
        if self.shared is None:
            return out
        if self.shared_gate is None:
            return out.add_(self.shared(x, step))
        return out.addcmul_(self.shared(x, step), F.linear(x, self.shared_gate).sigmoid_())

    def routed(self, x: Tensor, step: Step) -> Tensor:
        """A rank with no tokens calls only this, to lend its experts to the others."""
        x = step.pooled.gather(x) if step.pooled else x
        logits = F.linear(x.to(self.router.dtype), self.router)
        choices = step.kernels.route(logits, self.rank_bias, self.routing)
        if len(self.hits) < len(self.router):
            local, count = choices.experts - self.up.experts.start, len(self.hits)
            local = local.clamp(max=count).masked_fill_(local < 0, count)
            choices = Choices(local, choices.shares, len(self.router) - count)
        own = self.narrow(x, step) if self.narrow else x
        out = step.kernels.expert_mlp(own, choices, self.up.matrices, self.down.matrices, self.hits)
        out = self.widen(out, step) if self.widen else out
        return step.pooled.scatter(out) if step.pooled else out
