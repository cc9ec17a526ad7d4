"""A profiler trace of one step, for Perfetto or chrome://tracing."""

from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from plait.bench.layers.calls import Call
from plait.bench.timing import Work

# The first run under the profiler is slow to start.
_STEPS = 3


def write_trace(step: Work, calls: list[Call], device: torch.device, file: Path) -> None:
    """The step as it was timed, then each call under its name, which a graph cannot carry."""
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    labelled = [("step", step)] * _STEPS
    labelled += [(f"{one.module}: {one.operation} {one.weight}".strip(), one.run) for one in calls]
    with profile(activities=activities) as profiler:
        for label, work in labelled:
            with record_function(label):
                work()
                if on_gpu:
                    torch.cuda.synchronize(device)
    profiler.export_chrome_trace(str(file))
