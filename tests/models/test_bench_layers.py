import argparse
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from plait.bench.layers import costs, floors, measure
from plait.bench.layers.breakdown import OUTSIDE
from plait.bench.layers.cases import Case
from plait.bench.layers.floors import Ceilings
from plait.bench.layers.leases import cache_for, leased, needed_bytes
from plait.bench.layers.part import Part
from plait.cache import Domains
from plait.cli import bench
from plait.compat.options import read_options
from plait.config.checkpoint import Checkpoint
from plait.errors import ConfigError
from plait.kernels import kernels_for
from plait.layers.mlp import Mlp
from support.places import POCKET, outside_file

MANAGER = "kv_cache_config.use_kv_cache_manager_v2"
SMALL = "--batch-size 3 --seq-len-kv-cache 70"


@pytest.fixture
def run(monkeypatch, capsys):
    """The command's JSON, on a device that reads a byte and does ten operations a nanosecond."""
    monkeypatch.setattr(Ceilings, "measure", lambda *_: Ceilings(1e9, 1e10))

    def command(model, flags):
        parser = argparse.ArgumentParser()
        bench.register(parser.add_subparsers())
        words = ["bench", "layers", str(model), "--json", "--dtype", "float32", *flags.split()]
        args = parser.parse_args(words)
        args.run(args)
        return json.loads(capsys.readouterr().out)

    return command


def only(report, kernel, of=None):
    (row,) = (r for r in report["kernels"] if r["kernel"] == kernel and of in (None, r["of"]))
    return row


@pytest.mark.parametrize(
    ("name", "layers", "token_bytes", "state_bytes"),
    [
        ("Nemotron-3-Nano-30B-A3B", [4, 5, 6], 1024, 64 * 64 * 128 * 4 + 3 * 6144 * 2),
        ("Qwen3-Next-80B-A3B-Thinking", [6, 7], 2048, 32 * 128 * 128 * 4 + 3 * 8192 * 2),
    ],
)
@pytest.mark.parametrize("given", [{}, {"elastic": False}, {MANAGER: False}])
def test_the_stock_cases_fit_in_little_more_than_they_need(
    name, layers, token_bytes, state_bytes, given
):
    checkpoint, case = Checkpoint.open(outside_file(f"configs/{name}")), Case(True, 128, 1, 8193)
    part = Part.of(checkpoint, read_options(given), layers, case, sizing_only=True)
    needed, gpu_bytes, unit = 128 * (129 * 64 * token_bytes + state_bytes), 70 << 30, 2 << 20
    cache = cache_for(part, case, gpu_bytes, unit, Domains.over(part.spec, 1, gpu_bytes, unit))
    assert needed_bytes(part.spec, case) == needed <= cache.budget_bytes <= 1.01 * needed
    assert cache.tiers.memory.sizes.is_fixed == bool(given)
    assert part.design.decoder.head.values.numel() == part.design.decoder.embedding.numel() == 0
    with leased(cache, case) as slots:
        assert len(np.unique(slots.pages)) == 128 * 129 and len(np.unique(slots.states)) == 128
        assert slots.pages.min() > 0 and slots.states.min() > 0
    cache.check()
    assert cache.tiers.memory.active_bytes == 0


def test_qwen4s_kernels_are_counted(run, tiny):
    report = run(tiny("qwen4_exp"), f"--layer-indices 0,1 {SMALL}")
    for kernel in ("norm_streams", "mix_streams", "embed_ngrams", "gate_ngrams", "index_groups"):
        assert all(row["bytes"] for row in report["kernels"] if row["kernel"] == kernel)
    # For each token: its queries and the 6 groups that it picks, then 17 keys, or 24 tokens' KV.
    assert only(report, "choose_groups")["bytes"] == 4 * 3 * (16 * 16 + 6 + 17 * 16)
    assert only(report, "attend_to_groups")["bytes"] == 4 * 3 * (3 * 128 + 6 + 24 * 128)
    assert only(report, "embed_ngrams")["bytes"] == 4 * 3 * (3 + 2 * 96)


def test_the_matmul_ceiling_counts_two_operations_for_each_product(monkeypatch):
    monkeypatch.setattr(floors, "median_seconds", lambda *_, **__: 0.5)
    monkeypatch.setattr(floors, "read_bytes_per_second", lambda _: 1e9)
    assert Ceilings.measure(torch.device("cpu"), torch.float32) == Ceilings(1e9, 4 * 1024**3)


def test_a_sweep_gives_tables_a_chart_and_a_trace(run, tiny, tmp_path):
    plot, trace = tmp_path / "layers.svg", tmp_path / "trace.json"
    flags = "--layer-indices 1,0 --batch-size 3,1 --seq-len-kv-cache 70"
    report = run(tiny("qwen3_next"), f"{flags} --plot {plot} --trace {trace}")
    assert [(row["batch"], row["finite"]) for row in report["steps"]] == [(1, True), (3, True)]
    assert {row["module"].split(".")[2] for row in report["modules"][1:5]} == {"0", "1"}
    for step in report["steps"]:
        for table in ("kernels", "modules"):
            each = [r["floor_us"] or 0 for r in report[table] if r["batch"] == step["batch"]]
            assert sum(each) == pytest.approx(step["floor_us"], abs=0.05)
    assert all((row["floor_us"] is None) == (row["kernel"] == OUTSIDE) for row in report["kernels"])
    assert "paged_attention" in plot.read_text()
    names = {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"step", "model.layers.1.self_attn: paged_attention"} <= names


def test_costs_follow_from_the_shapes(run, tiny):
    report = run(tiny("nemotron_h"), f"--layer-indices 1,5 {SMALL}")
    attention, out = only(report, "paged_attention"), only(report, "linear", "out")
    assert attention["bytes"] == 4 * 3 * (71 * 2 * 2 * 16 + 2 * 64)
    assert attention["flops"] == 4 * 3 * 71 * 64
    assert (out["bytes"], out["flops"]) == (4 * (64 * 64 + 2 * 3 * 64), 2 * 3 * 64 * 64)
    assert (out["bound"], out["floor_us"]) == ("bandwidth", out["bytes"] / 1e3)
    assert report["state_bytes"] == 0 and report["needed_bytes"] == 3 * 128 * 256


def test_a_prefill_is_causal_and_starts_from_no_state(run, tiny):
    flags = "--layer-indices 0,1 --run-type CTX --seq-len-q 100 --seq-len-kv-cache 0,30"
    rows = run(tiny("nemotron_h"), flags)["kernels"]
    fresh, resumed = (row for row in rows if row["kernel"] == "selective_scan")
    assert resumed["bytes"] - fresh["bytes"] == 4 * 8 * 16 * 32
    flops = [row["flops"] for row in rows if row["kernel"] == "paged_attention"]
    assert flops == [4 * 64 * 5050, 4 * 64 * 8050]
    assert {row["bound"] for row in rows if row["of"] == "project"} == {"compute"}


def test_a_decay_for_each_channel_is_counted(run, tiny):
    rule = only(run(tiny("kimi_linear"), f"--layer-indices 0 {SMALL}"), "channel_delta_rule")
    # For each token: a query, key, value, decay and output, a gate for each head, and a state.
    # The logs have 5, 6 and 7 entries, and gain one each: a key, value and decay, and the weights.
    assert rule["bytes"] == 4 * (3 * (5 * 128 + 4 + 128 * 32) + 4 + 128 + 21 * (3 * 128 + 4))


def test_drafts_read_each_state_once_and_share_their_context(run, tiny):
    report = run(tiny("nemotron_h"), f"--layer-indices 0,1 {SMALL} --seq-len-q 4")
    assert only(report, "causal_conv")["module"] == only(report, "selective_scan")["module"]
    assert only(report, "paged_attention")["bytes"] == 4 * 3 * (74 * 64 + 4 * 2 * 64)


def test_only_experts_that_are_hit_count_and_other_groups_hit_them_too(run, tiny):
    model = tiny("nemotron_h", n_routed_experts=32, moe_shared_expert_intermediate_size=40)
    flags = "--layer-indices 5 --batch-size"
    report = run(model, f"{flags} 1,64")
    one, many = (row for row in report["kernels"] if row["kernel"] == "expert_mlp")
    assert one["experts_hit"] == 2 and many["experts_hit"] >= 28
    assert one["bytes"] == 4 * (2 * 2 * 48 * 64 + 2 * 64 + 2 * 2)
    assert (report["pools"], report["needed_bytes"]) == ("none", 0)
    pooled = run(model, f"{flags} 1 --dp 4")
    assert only(pooled, "linear", "router")["flops"] == 2 * 4 * 32 * 64
    assert only(run(model, f"{flags} 64 --dp 4"), "expert_mlp")["experts_hit"] == 8
    assert "collectives are left out" in pooled["ranks"]


def test_a_rank_has_its_own_heads_in_fixed_pools_and_domains(run, tiny):
    model, flags = tiny("qwen3_next"), f"--layer-indices 0,1 {SMALL}"
    whole = run(model, flags)
    half = run(model, f"{flags} --tp 2 --no-use-kv-cache-manager-v2 --domains 2 --fork-batch 1")
    assert (whole["pools"], half["pools"]) == ("elastic", "fixed")
    assert half["needed_bytes"] * 2 == whole["needed_bytes"] and half["steps"][0]["finite"]
    assert only(half, "paged_attention")["flops"] * 2 == only(whole, "paged_attention")["flops"]


def test_latent_attention_counts_only_chosen_tokens(run, tiny):
    report = run(tiny("deepseek_v32", index_topk=16), f"--layer-indices 0 {SMALL}")
    assert only(report, "latent_attention")["flops"] == 2 * 3 * 16 * 4 * (16 + 2 * 32)
    assert only(report, "choose_tokens")["floor_us"] > 0


def test_any_new_kernel_is_timed_with_or_without_a_model(run, tiny, monkeypatch):
    def kernels(device):
        real = kernels_for(device)
        added = {"gated_linear": lambda x, matrix: F.linear(x, matrix.values), "novel": torch.tanh}
        return SimpleNamespace(**vars(real) | added)

    def forward(self, x, step):
        inner = step.kernels.gated_linear(x, *self.up.matrices)
        return self.down(step.kernels.novel(inner), step)

    monkeypatch.setattr(measure, "kernels_for", kernels)
    monkeypatch.setattr(Mlp, "forward", forward)
    report = run(tiny("nemotron_h"), f"--layer-indices 2 {SMALL}")
    assert only(report, "gated_linear", "up")["flops"] == 2 * 3 * 64 * 96
    novel = only(report, "novel")
    assert (novel["bound"], novel["floor_us"]) == ("no model", None)
    assert costs.cost_of("linear", None, (), {"unknown": 1}) is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layer-indices 99", "has 99, but this model's layers are 0 to"),
        ("--seq-len-q 17", "at most 15 drafts"),
        ("--seq-len-kv-cache 0", "follows at least one token"),
        ("--max-seq-len 70", "is 71, but --max-seq-len is 70"),
        ("--max-batch-size 2", "--batch-size is 3, but --max-batch-size is 2"),
        ("--seq-len-q 2 --max-batch-tokens 5", "is 6, but --max-batch-tokens is 5"),
        ("--cache-memory 4096", "3 requests of 71 tokens need a cache of"),
        ("--batch-size 100000000", "do not fit"),
        ("--sparse-attention rocket", "prunes a prompt between steps"),
        ("--trace missing/trace.json", "there is no folder missing"),
        ("--plot layers.txt", "--plot writes"),
    ],
)
def test_bad_input_is_refused_by_name(run, flags, message):
    with pytest.raises(ConfigError, match=message):
        run(POCKET, f"--layer-indices 0,1 {SMALL} {flags}")
