import json
import sys

import pytest

from plait.cli.main import main
from support.places import outside_file


@pytest.fixture
def plan(monkeypatch, capsys):
    def run(name, *flags):
        words = ["plait", "plan", str(outside_file(f"configs/{name}")), "--json", *flags]
        monkeypatch.setattr(sys, "argv", words)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        main()
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("name", "kv_bytes", "state_mib"),
    [
        ("Qwen3-Next-80B-A3B-Thinking", 12 * 2 * 2 * 256 * 2, 73.7),
        ("Qwen3.5-397B-A17B", 15 * 2 * 2 * 256 * 2, 183.2),
        ("Nemotron-3-Nano-30B-A3B", 6 * 2 * 2 * 128 * 2, 46.8),
        ("granite-4.0-h-tiny", 4 * 2 * 4 * 128 * 2, 54.7),
        ("LFM2.5-350M", 6 * 2 * 8 * 64 * 2, 0.0),
        ("DeepSeek-R1", 61 * 576 * 2, 0),
        ("GLM-4.7", 92 * 2 * 8 * 128 * 2, 0),
    ],
)
def test_published_configs(plan, name, kv_bytes, state_mib):
    sizes = plan(name)
    assert sizes["kv_bytes_per_token"] == kv_bytes
    assert round(sizes["state_bytes"] / 2**20, 1) == state_mib
    assert plan(name, "--kv-dtype", "fp8")["kv_bytes_per_token"] == kv_bytes // 2


def test_weights_that_do_not_fit_the_gpu_are_said_so(plan):
    sizes = plan("DeepSeek-R1")
    assert "do not fit" in sizes["choices"]["cache_memory"]["reason"]
    assert {row["requests"] for row in sizes["fits"]} == {0}
