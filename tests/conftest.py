import os

# Before torch loads, and inherited by servers: two threads on busy cores are far slower than one.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# The oracle is transformers' own PyTorch, and never a kernel that it fetches.
os.environ["USE_HUB_KERNELS"] = "NO"

import functools
import json
import signal
import sys
from contextlib import ExitStack

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# transformers would pick these GPU-only packages for the oracle, which runs on the CPU.
sys.modules["fla"] = sys.modules["causal_conv1d"] = None

# A shell starts a background job with Ctrl-C ignored, and tests and their servers inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption(
        "--as-gpu",
        choices=["sm_80", "sm_86", "sm_89", "sm_100", "sm_120", "sm_121"],
        help="on a Hopper, launch kernels as on this GPU; servers and ranks are not affected",
    )


def pytest_configure(config):
    if not (name := config.getoption("--as-gpu")):
        return
    from plait.kernels.gpu.device import as_gpu, current_gpu, is_hopper
    from support.gpus import GPUS

    if torch.cuda.is_available() and not is_hopper():
        raise pytest.UsageError("--as-gpu needs a Hopper, which has all that the others have.")
    # Splits and domains are planned for the processors that are really there.
    stack = ExitStack()
    stack.enter_context(as_gpu(GPUS[name]._replace(processors=current_gpu().processors)))
    config.add_cleanup(stack.close)


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_fp8") and (
        torch.cuda.is_available() or item.config.getoption("--as-gpu")
    ):
        from plait.kernels.gpu.device import current_gpu

        if not current_gpu().has_fp8:
            pytest.skip("this GPU has no FP8 type")


def pytest_collection_modifyitems(items):
    """These folders hold hundreds of short tests. With them last, the workers end together."""
    items.sort(key=lambda item: item.path.parent.name in ("engine", "models"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` gives the folder of a random checkpoint. Do not edit it."""
    from transformers.utils import logging

    from support import tiny_models

    logging.disable_progress_bar()
    made = {}

    def folder(family, **overrides):
        key = json.dumps([family, overrides], sort_keys=True)
        if key not in made:
            made[key] = tiny_models.make(family, tmp_path_factory.mktemp(family), **overrides)
        return made[key]

    return folder


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """`seeing(family)` is like `tiny`, with a vision tower, a tokenizer and a chat template."""
    from support import tiny_vision

    return functools.cache(
        lambda family="qwen3_5": tiny_vision.make(family, tmp_path_factory.mktemp(family))
    )


@pytest.fixture
def start():
    """`start(model, **options)` gives a watched LLM that is closed after the test."""
    from support.engines import WatchedLLM

    started = []

    def make(model, **options):
        started.append(WatchedLLM(model, **options))
        return started[-1]

    yield make
    for llm in started:
        llm.close()
