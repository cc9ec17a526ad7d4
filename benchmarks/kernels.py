"""The GPU kernels at Qwen3.5-9B's shapes, beside cuDNN and, where installed, FlashInfer and fla.

Usage: python benchmarks/kernels.py [attention] [delta]
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from plait.kernels import gpu

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.kernel_cases import Case

HEADS, KV_HEADS, SIZE = 16, 4, 256
SPLITS = 4 * torch.cuda.get_device_properties().multi_processor_count // KV_HEADS


def report(name, **kernels):
    """In a graph, with a cold L2 cache."""
    times = []
    for who, run in kernels.items():
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        times.append(f"{who} {do_bench(graph.replay, return_mode='median') * 1e3:.0f} us")
    print(f"{name}: {', '.join(times)}", flush=True)


def own_attention(case):
    arguments, _ = case.attention(HEADS, KV_HEADS, SIZE, 64, True)
    query, pages = gpu.rotate_and_store(*arguments), arguments[5]
    return query, pages, lambda: gpu.paged_attention(query, pages, SIZE**-0.5, None, case.layout)


def decode_attention(batch, context):
    case = Case(torch.bfloat16, [context - 1] * batch, [], splits=SPLITS)
    query, pages, own = own_attention(case)
    peers = {}
    if find_spec("flashinfer"):
        import flashinfer

        workspace = query.new_empty(256 << 20, dtype=torch.uint8)
        peer = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True, backend="fa2"
        )
        table = case.layout.page_table[case.layout.rows]
        offsets = torch.arange(batch + 1, dtype=torch.int32) * table.shape[1]
        last = torch.full((batch,), 64, dtype=torch.int32)
        types = {"q_data_type": query.dtype, "kv_data_type": query.dtype}
        peer.plan(offsets, table.flatten(), last, HEADS, KV_HEADS, SIZE, 64, **types)
        peers["FlashInfer"] = lambda: peer.run(query, tuple(pages))
    report(f"decode attention, {batch} x {context}", plait=own, **peers)


def attention():
    for batch, context in ((1, 2048), (64, 2048), (128, 8192)):
        decode_attention(batch, context)
    case = Case(torch.bfloat16, [], [(0, 8192, [])])
    dense = [case.random(1, heads, 8192, SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]

    def cudnn():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            torch.nn.functional.scaled_dot_product_attention(
                *dense, is_causal=True, enable_gqa=True
            )

    report("prefill attention, 8192", plait=own_attention(case)[2], cuDNN=cudnn)


def delta_rule(name, case, batch):
    arguments, peers = case.delta(16, 32, 128, 128), {}
    if find_spec("fla"):
        from fla.ops import gated_delta_rule as fla

        peer = fla.chunk_gated_delta_rule if batch == 1 else fla.fused_recurrent_gated_delta_rule
        shape = batch, case.num_tokens // batch, 32
        qkv = [case.random(*shape, 128) for _ in range(3)]
        given = {
            "g": -case.small(*shape).abs(),
            "beta": case.random(*shape).sigmoid(),
            "initial_state": case.small(batch, 32, 128, 128),
        }
        peers["fla"] = lambda: peer(
            *qkv, **given, output_final_state=True, use_qk_l2norm_in_kernel=True
        )
    report(name, plait=lambda: gpu.gated_delta_rule(*arguments), **peers)


def delta():
    delta_rule("delta rule, decode of 256", Case(torch.bfloat16, [1] * 256, []), 256)
    delta_rule("delta rule, prefill of 8192", Case(torch.bfloat16, [], [(1, 8192, [])]), 1)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    with torch.inference_mode():
        for part in sys.argv[1:] or ("attention", "delta"):
            {"attention": attention, "delta": delta}[part]()
