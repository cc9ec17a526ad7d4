"""What the hardware can do, measured on the spot."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional as F

from plait.layers.linear import Linear
from plait.models.decoder import Decoder


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"


def median_seconds(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """By the host's clock, waiting for the device. The first run only warms up."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def read_bytes_per_second(device: torch.device) -> float:
    """A streaming read of random data, many times the size of any cache."""
    if device.type == "cpu":
        data = torch.rand(1 << 27)
        return data.nbytes / median_seconds(data.sum, device)
    from plait.kernels.gpu.probe import read_all

    data, passes = torch.rand(1 << 30, device=device), 20
    seconds = median_seconds(lambda: [read_all(data) for _ in range(passes)], device)
    return passes * data.nbytes / seconds


def weight_matmul_seconds(decoder: Decoder, num_tokens: int) -> float:
    """Every projection on `num_tokens` tokens and the output head on one, with nothing else."""
    head = decoder.head
    weights = [module.weight for module in decoder.modules() if isinstance(module, Linear)]
    widths = {weight.shape[1] for weight in (*weights, head)}
    inputs = {width: head.new_empty(num_tokens, width).normal_() for width in widths}

    def multiply() -> None:
        for weight in weights:
            F.linear(inputs[weight.shape[1]], weight)
        F.linear(inputs[head.shape[1]][:1], head)

    return median_seconds(multiply, head.device)
