"""Kernels compile for each kind of GPU at real models' shapes, and fit in its memories."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="its inputs must be on a CPU"),
]


def python(*arguments):
    """In a process of its own, since this one has Triton's interpreter on."""
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("groups", ["kernels", "products shapes"])
@pytest.mark.parametrize("name", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_kernels_compile_and_fit(name, groups):
    done = python("-m", "support.compile_kernels", name, *groups.split())
    assert done.returncode == 0, done.stderr
    assert "bytes shared" in done.stdout


PLANTED = """
import pytest
from plait.kernels.gpu.device import as_gpu
from support import compiling
from support.compile_kernels import GPUS, MAMBA, WIDEST, Case, attention, recurrent, step, torch

def refusal(name, launch):
    with pytest.raises(AssertionError) as caught, compiling.compiling_for(GPUS[name]):
        launch()
    return str(caught.value)

@as_gpu(GPUS["sm_100"])
def tiles_for_a_larger_gpu():
    attention(Case(torch.bfloat16, [70], []), WIDEST)

with compiling.sizes_only():
    early = refusal("sm_89", tiles_for_a_larger_gpu)
    compiling.TENSOR_MEMORY_COLUMNS = 64
    assert "_scan" in refusal("sm_100", lambda: recurrent(step(), [], [MAMBA["Falcon-H1-3B"]]))
assert "_decode_splits" in early and early == refusal("sm_89", tiles_for_a_larger_gpu)
"""


def test_a_kernel_that_does_not_fit_is_caught(tmp_path, monkeypatch):
    """A compilation that stops early must also find the same sizes as a whole one."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    done = python("-c", PLANTED)
    assert done.returncode == 0, done.stderr


RACE = """
import triton
from plait.kernels.gpu import product
from support.compile_kernels import GPUS, compiling_for
from support.compile_products import experts

@triton.jit
def no_wait():
    pass

product.finish_dots = no_wait
with compiling_for(GPUS["sm_90"]):
    experts("int4", 8192)
"""


def test_a_product_whose_operand_is_overwritten_is_caught(tmp_path):
    (script := tmp_path / "race.py").write_text(RACE)
    assert "_project_experts races with itself" in python(script).stderr
