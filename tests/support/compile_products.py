"""Matrix products, experts, routing and norms at real shapes, for `compile_kernels`."""

from dataclasses import replace

import torch

from plait.kernels import gpu
from plait.kernels.gpu.device import current_gpu
from plait.kernels.interface import Choices, Routing
from support.compiling import sizes_only
from support.kernel_cases import FORMATS

KINDS = "dense", "fp8", "int4 zeros", "nvfp4"


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def matrix(kind, *shape, dtype=torch.bfloat16):
    narrow = FORMATS[kind].quantized_input and current_gpu().has_fp8 and dtype.itemsize == 2
    format = replace(FORMATS[kind], quantized_input=narrow)
    return format.matrix(shape, dtype, True).to_empty(device="cpu")


def mlp(kind, tokens, dtype=torch.bfloat16):
    """Qwen3.5-27B's."""
    up, down = matrix(kind, 34816, 5120, dtype=dtype), matrix(kind, 5120, 17408, dtype=dtype)
    gpu.linear(gpu.gated_linear(empty(tokens, 5120, dtype=dtype), up, down.quantized_input), [down])


def experts(kind, tokens, count=257, top_k=9, width=2048, inner=512, parts=2):
    """Qwen3.5-35B-A3B's, by default."""
    choices = Choices(empty(tokens, top_k, dtype=torch.int32), empty(tokens, top_k).float())
    up, down = matrix(kind, count, parts * inner, width), matrix(kind, count, width, inner)
    gpu.expert_mlp(empty(tokens, width), choices, up, down, empty(count, dtype=torch.int32))


def products():
    """Each encoding down to machine code, and then each size of tile as far as its memory."""
    x, gain, narrow = empty(2, 5120), empty(5120).float(), current_gpu().has_fp8
    gpu.rms_norm(x, gain, 1e-6, x, narrow)
    gpu.silu_gate(x)
    gpu.gated_rms_norm(x.view(2, 40, 128), x.view(2, 40, 128), gain[:128], 1e-6, False, narrow)
    gpu.route(empty(2, 264), 256, None, Routing(8, shared="gated"))
    gpu.route(empty(2, 256).float(), 256, gain[:256], Routing(8, True, 2.5, 8, 4))
    for kind in KINDS[1:]:
        gpu.linear(x, [matrix(kind, 16384, 5120), matrix("dense", 96, 5120)])
    experts("fp8", 8192)
    # Only Hopper multiplies widened weights while its threads run on.
    for kind in ("int4", "nvfp4", "fp8 weights") * (current_gpu().arch == 90):
        mlp(kind, 256)
        for tokens in (1, 32, 8192):
            experts(kind, tokens)
    # A CPU would take minutes over the products that a GPU leaves to cuBLAS.
    with sizes_only(), NoProducts():
        for kind in KINDS:
            for tokens in (1, 64, 256, 8192):
                mlp(kind, tokens)
            for tokens in (32, 1024, 8192):
                experts(kind, tokens)
        mlp("nvfp4", 1, torch.float32)
        for tokens in (1, 8192):
            experts("nvfp4", tokens, 128, 6, 2688, 1856, parts=1)


class NoProducts(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            return args[0].new_empty(len(args[0]), len(args[1]))
        return kwargs["out"] if function is torch.mm else function(*args, **kwargs or {})
