"""Kimi delta attention (arXiv 2510.26692): a delta net whose decay differs by key channel."""

import torch
from torch import Tensor

from plait.cache.spec import CacheArray, Kind
from plait.kernels.interface import Activations, DeltaGates
from plait.layers.base import LoggedLayer, Step
from plait.layers.conv import CausalConv
from plait.layers.linear import Linear
from plait.layers.norm import RmsNorm
from plait.layers.shards import Shards, in_sections, indices, sharded_array, spread
from plait.weights.formats.base import placeholder
from plait.weights.targets import Targets, Weight, prefixed


class ChannelDeltaNet(LoggedLayer):
    """The decay (`f`) and the output's gate (`g`) each come through a projection of rank `size`."""

    def __init__(
        self,
        width: int,
        heads: int,
        size: int,
        conv_width: int,
        eps: float,
        dtype: torch.dtype,
        state_dtype: str,
    ) -> None:
        super().__init__()
        self.size, inner = size, heads * size
        self._array = CacheArray("recurrent", Kind.STATE, (heads, size, size), state_dtype)
        # The small ones come last: checkpoints often leave them unquantized, as one more matrix.
        sizes = dict.fromkeys(("q_proj", "k_proj", "v_proj"), inner)
        sizes |= {"f_a_proj": size, "g_a_proj": size, "b_proj": heads}
        self.project: Linear = Linear(width, sizes, dtype)
        self.conv = CausalConv(3 * inner, conv_width, dtype)
        self.norm = RmsNorm(size, eps)
        self.out = Linear(inner, {"o_proj": width}, dtype)
        self._kept_heads: dict[int, Tensor] = {}
        self._kept_channels: dict[int, Tensor] = {}
        self._hold(heads, dtype)

    @property
    def log_sizes(self) -> tuple[int, int, int, int, int]:
        return self.heads, self.heads, self.size, self.size, self.size

    def cache_arrays(self) -> list[CacheArray]:
        return [self._array, self.conv.cache_array]

    def shard(self, shards: Shards) -> None:
        """Every rank has the whole of both low-rank inputs."""
        heads, _ = shards.tensor.heads(self.heads, self.heads, "delta heads")
        own, whole = spread(heads, self.size), range(self.size)
        sizes = list(self.project.out_sizes.values())
        self.project.keep_outputs(in_sections(sizes, [own, own, own, whole, whole, heads]))
        self.conv.keep(in_sections(sizes[:3], [own] * 3))
        self.out.keep_inputs(own, shards.tensor)
        self._array = sharded_array(self._array, [heads])
        self._kept_heads, self._kept_channels = {2: indices([heads])}, {0: indices([own])}
        self._hold(len(heads), self.widen.dtype)

    def weights(self) -> Targets:
        kept, rate = self._kept_channels, self.rate.view(1, 1, -1, 1)
        weights: Targets = {
            "A_log": Weight(rate, convert=torch.exp, dummy_mean=-3.0, kept=self._kept_heads),
            "dt_bias": Weight(self.rate_bias.flatten(), kept=kept),
            "f_b_proj.weight": Weight(self.widen[0], kept=kept),
            "g_b_proj.weight": Weight(self.widen[1], kept=kept),
        }
        for name, taps in zip("qkv", self.conv.taps.T[:, None].chunk(3), strict=True):
            weights[f"{name}_conv1d.weight"] = Weight(taps, dummy_mean=0.25, kept=kept)
        weights |= prefixed("o_norm", self.norm.weights())
        return weights | self.project.weights() | self.out.weights()

    def forward(self, x: Activations, step: Step) -> Tensor:
        kernel, by_head = step.kernels.channel_delta_rule, (self.heads, self.size)
        sizes = 3 * self.heads * self.size, 2 * self.size, self.heads
        qkv, narrow, write = self.project(x, step).split(sizes, dim=-1)
        # One launch for both, which reads its inputs where they lie.
        wide = torch.bmm(narrow.unflatten(1, (2, -1)).transpose(0, 1), self.widen.mT)
        decay, gate = wide.unflatten(2, by_head)
        qkv = self.conv(qkv, self.cache["conv"], step)
        query, key, value = qkv.unflatten(1, (3, *by_head)).unbind(1)
        gates = DeltaGates(decay, write, self.rate, self.rate_bias)
        mixed = kernel(query, key, value, gates, self.cache["recurrent"], self.log, step.layout)
        normed = step.kernels.gated_rms_norm(
            mixed,
            gate,
            self.norm.gain,
            self.norm.eps,
            quantize=self.out.quantized_input,
            sigmoid=True,
        )
        return self.out(normed, step)

    def _hold(self, heads: int, dtype: torch.dtype) -> None:
        self.heads = heads
        self.rate, self.rate_bias = placeholder(heads), placeholder(heads, self.size)
        self.widen = placeholder(2, heads * self.size, self.size, dtype=dtype)
