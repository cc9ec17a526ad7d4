"""The GPU kernels at real models' shapes, beside cuDNN and, where installed, FlashInfer and fla.

Usage: python benchmarks/gpu_kernels.py [attention] [delta] [states] [latent] [experts] [sparse]
"""

import functools
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from plait.bench.ceilings import read_bytes_per_second
from plait.bench.timing import captured
from plait.config.features import RocketSettings
from plait.config.options import Options
from plait.kernels import gpu
from plait.kernels.interface import Skipping
from plait.kernels.planning import Splitting
from plait.layers.sparse import Pruned, Rocket

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.kernel_cases import FP8, Case

HEADS, KV_HEADS, SIZE = 16, 4, 256
SPLITS = Splitting(torch.cuda.get_device_properties().multi_processor_count, KV_HEADS)


@functools.cache
def bandwidth():
    return read_bytes_per_second(torch.device("cuda"))


def report(name, moved_bytes=None, **kernels):
    """In a graph, with a cold L2 cache. `moved_bytes` adds the share of the read bandwidth."""
    times, found = [], {}
    for who, run in kernels.items():
        replay = captured(run, torch.device("cuda"))
        seconds = found[who] = do_bench(replay, return_mode="median") / 1e3
        share = f" ({moved_bytes / seconds / bandwidth():.0%})" if moved_bytes else ""
        times.append(f"{who} {seconds * 1e6:.0f} us{share}")
    print(f"{name}: {', '.join(times)}", flush=True)
    return found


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
    turns = {
        name: own_attention(Case(torch.bfloat16, [], [(65536, 2048, [])], kv_dtype=kv_dtype))[2]
        for name, kv_dtype in (("bfloat16 KV", None), ("FP8 KV", FP8))
    }
    report("prefill attention, 2048 after 65536", **turns)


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
    return report(name, plait=lambda: gpu.gated_delta_rule(*arguments), **peers)


def delta():
    decode, prefill = Case(torch.bfloat16, [1] * 256, []), Case(torch.bfloat16, [], [(1, 8192, [])])
    return {
        "decode": delta_rule("delta rule, decode of 256", decode, 256),
        "prefill": delta_rule("delta rule, prefill of 8192", prefill, 1),
    }


def states():
    case = Case(torch.bfloat16, [1] * 256, [])
    for name, kernel, arguments in (
        ("delta rule, 32 x 128 x 128", gpu.gated_delta_rule, case.delta(16, 32, 128, 128)),
        ("the same by channel", gpu.channel_delta_rule, case.channel_delta(32, 128, 128)),
        ("Mamba2, 64 x 64 x 128", gpu.selective_scan, case.scan(8, 64, 128, 64)),
        ("Mamba2, 32 x 128 x 256", gpu.selective_scan, case.scan(2, 32, 256, 128)),
    ):
        written = int(arguments[-1].log_spans[:, 3].sum())
        moved_bytes = (256 + written) * arguments[4][0].nbytes
        report(f"{name}, decode of 256", moved_bytes, plait=functools.partial(kernel, *arguments))
    arguments = Case(torch.bfloat16, [], [(1, 8192, [])]).scan(8, 64, 128, 64)
    report("Mamba2, 64 x 64 x 128, prefill of 8192", plait=lambda: gpu.selective_scan(*arguments))
    kimi = Case(torch.bfloat16, [], [(1, 8192, [])]).channel_delta(32, 128, 128)
    report("delta rule by channel, prefill of 8192", plait=lambda: gpu.channel_delta_rule(*kimi))


def latent_decode(batch, context, heads=64):
    case = Case(
        torch.bfloat16, [context - 1] * batch, [], splits=Splitting(SPLITS.processors, 1, False)
    )
    arguments, latent_query = case.latent(heads, 64, 512)
    query, pages, scale = gpu.rotate_and_store(*arguments), arguments[5], 192**-0.5
    peers = {}
    if find_spec("flashinfer"):
        from flashinfer.mla import BatchMLAPagedAttentionWrapper

        workspace = query.new_empty(256 << 20, dtype=torch.uint8)
        peer = BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
        table = case.layout.page_table[case.layout.rows]
        offsets = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
        where = offsets, offsets * table.shape[1], table.flatten(), case.layout.positions + 1
        peer.plan(*where, heads, 512, 64, 64, False, scale, query.dtype, query.dtype)
        keys, latents = (array[:, :, 0].contiguous() for array in pages)
        peers["FlashInfer"] = lambda: peer.run(latent_query, query, latents, keys)
    report(
        f"latent attention, {heads} heads, {batch} x {context}",
        batch * context * 576 * query.itemsize,
        plait=lambda: gpu.latent_attention(query, latent_query, pages, scale, case.layout),
        **peers,
    )


def latent():
    latent_decode(256, 16384)
    latent_decode(8, 4096)


def expert_mlp(name, tokens, *shape, fp8=False):
    arguments = Case(torch.bfloat16, [1], []).experts(tokens, *shape, fp8=fp8)
    _, choices, up, down, _ = arguments
    moved_bytes = len(choices.experts.unique()) * (up.values[0].nbytes + down.values[0].nbytes)
    report(f"{name}, {tokens} tokens", moved_bytes, plait=lambda: gpu.expert_mlp(*arguments))


def experts():
    for tokens in (1, 64, 8192):
        expert_mlp("Qwen3-Next's experts", tokens, 512, 10, 2048, 512, 2)
        expert_mlp("Qwen3-Next's experts in FP8", tokens, 512, 10, 2048, 512, 2, fp8=True)
        expert_mlp("Nemotron 3 Nano's experts", tokens, 128, 6, 2688, 1856, 1)


def skip_softmax(name, case, every):
    """All queries like one direction, which one page in `every` has."""
    query, pages, dense = own_attention(case)
    query[..., 0], pages.keys[..., 0] = 64, 0
    pages.keys[case.layout.page_table[:, ::every], :, :, 0] = 8
    skipping = Skipping(100.0, 100.0, torch.zeros(2, dtype=torch.int64, device="cuda"))

    def skip():
        gpu.paged_attention(query, pages, SIZE**-0.5, None, case.layout, skipping)

    skip()
    seen, skipped = skipping.tiles.tolist()
    report(f"{name}, {skipped / seen:.1%} of tiles skipped", dense=dense, skip_softmax=skip)


def rocket_decode(batch, context):
    """A decode step's whole attention, choosing included."""
    rocket = Rocket(RocketSettings.of(Options(sparse_attention="rocket")))

    def selected(case, query, pages):
        selection = rocket.prepare(query, pages, SIZE**-0.5, case.layout)
        gpu.paged_attention(query, pages, SIZE**-0.5, None, case.layout, selection)

    whole = Case(torch.bfloat16, [context - 1] * batch, [], splits=SPLITS)
    pruned = Case(torch.bfloat16, [rocket.settings.prompt_budget + 256] * batch, [])
    query, pages, dense = own_attention(whole)
    kernels = {
        "dense": dense,
        "rocket, 256 tokens into a reply": functools.partial(
            selected, pruned, *own_attention(pruned)[:2]
        ),
        "rocket with nothing pruned": functools.partial(selected, whole, query, pages),
    }
    report(f"decode attention, {batch} x {context}", **kernels)
    if batch < rocket.settings.window_size:
        return
    length = context - rocket.settings.prompt_budget
    pruning = Rocket(rocket.settings, [Pruned(0, length, batch)])
    seconds = do_bench(lambda: pruning.prepare(query, pages, SIZE**-0.5, whole.layout)) / 1e3
    print(f"pruning {length} tokens in one layer: {seconds * 1e6:.0f} us")


def sparse():
    prefill = Case(torch.bfloat16, [], [(0, 65536, [])])
    for every in (11, 2, 1):
        skip_softmax("prefill attention, 65536", prefill, every)
    skip_softmax(
        "decode attention, 32 x 65536", Case(torch.bfloat16, [65535] * 32, [], splits=SPLITS), 11
    )
    rocket_decode(32, 65536)
    rocket_decode(1, 65536)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (attention, delta, states, latent, experts, sparse)}
    print(f"{torch.cuda.get_device_name()}, reading {bandwidth() / 1e12:.2f} TB/s")
    with torch.inference_mode():
        for name in sys.argv[1:] or parts:
            parts[name]()
