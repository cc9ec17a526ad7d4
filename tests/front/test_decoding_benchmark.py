import json
import subprocess
import sys

import pytest

from support.places import ROOT

pytestmark = pytest.mark.slow


def test_one_command_gives_each_figure_of_a_shape():
    script = sys.executable, ROOT / "benchmarks/decoding.py"
    flags = "tiny --parts steps,agents,sampling --divide-tokens 256 --turns 2 --max-batch-size 64"
    printed = subprocess.check_output([*script, *flags.split(), "--cache-memory", "256MiB"])
    lines = [json.loads(line) for line in printed.splitlines()]
    assert [line["figure"] for line in lines] == [
        *("plain step", "greedy", "top_p", "top_k_top_p_presence"),
        *["step with drafts"] * 3,
        *["agents"] * 2,
    ]
    assert [line["forced_tokens"] for line in lines[-2:]] == [3, 1]
