"""RMS normalisation."""

from torch import Tensor, nn

from plait.layers.base import Step, Weight, placeholder


class RmsNorm(nn.Module):
    """A zero-centred checkpoint stores the gain minus one."""

    def __init__(self, size: int, eps: float, *, zero_centred: bool = False) -> None:
        super().__init__()
        self.gain = placeholder(size)
        self.eps = eps
        self.zero_centred = zero_centred

    def weights(self) -> dict[str, Weight]:
        if self.zero_centred:
            return {"weight": Weight(self.gain, convert=lambda stored: stored + 1)}
        return {"weight": Weight(self.gain, dummy_mean=1.0)}

    def forward(self, x: Tensor, step: Step, update: Tensor | None = None) -> Tensor:
        return step.kernels.rms_norm(x, self.gain, self.eps, update)
