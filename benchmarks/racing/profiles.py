"""Where a step's time goes, kernel by kernel. The engine must run in this process."""

from collections import Counter

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from racing.workloads import DECODE_CONTEXT, PREFILL

DECODE_STEPS = 8


def profiles(driver, batches):
    found = {}
    for batch in batches:
        with driver.decoding(batch, DECODE_CONTEXT):
            found[f"decode at batch {batch}"] = by_kernel(driver.engine.step, DECODE_STEPS)
    found["prefill"] = by_kernel(lambda: driver.first_token_ms(driver.text(PREFILL)), 1)
    return found


def by_kernel(work, repeats):
    """Name, count and microseconds for one `work`, longest first. On a CPU, of torch's calls."""
    on_gpu = torch.cuda.is_initialized()
    # Steps overlap, so without the waits the profile would hold parts of others.
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    wait()
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        for _ in range(repeats):
            work()
        wait()
    counts, totals = Counter(), Counter()
    for name, microseconds in (_on_gpu if on_gpu else _on_cpu)(profiler.events()):
        counts[name] += 1
        totals[name] += microseconds
    return [(name, counts[name] / repeats, total / repeats) for name, total in totals.most_common()]


def _on_cpu(events):
    return ((one.name, one.self_cpu_time_total) for one in events)


def _on_gpu(events):
    """A kernel may start early and wait, so only its time after the one before it ends counts."""
    kernels, busy_until = (one for one in events if one.device_type == DeviceType.CUDA), 0
    for one in sorted(kernels, key=lambda one: one.time_range.end):
        yield one.name, one.time_range.end - max(one.time_range.start, busy_until)
        busy_until = one.time_range.end
