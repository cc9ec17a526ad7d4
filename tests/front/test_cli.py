import json
import subprocess

import pytest

from support.places import POCKET
from support.servers import PLAIT, SMALL


def plait(*words, stdin=None, status=0):
    done = subprocess.run([*PLAIT, *map(str, words)], input=stdin, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def test_generate():
    done = plait(
        "generate", POCKET, "Count from 3 to 6.", "--temperature=0", "--no-thinking", *SMALL
    )
    assert done.stdout == "3, 4, 5, 6.\n"


def test_chat_remembers_earlier_turns():
    lines = "The code for otter is 48213.\n\nWhat is the code for otter?\n"
    said = plait("chat", POCKET, "--temperature=0", *SMALL, stdin=lines).stdout
    assert "Noted.\n" in said and said.endswith("The code for otter is 48213.\n")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["generate", "./nowhere", "a"], "'./nowhere' is not a folder"),
        (["generate", POCKET, "a", "--cache-memory", "lots"], "'lots' is not a size"),
        (["generate", POCKET, "a", "--cache-memory", "1k"], "holds no request"),
        (["generate", POCKET, "a", "--top-p", "7"], "top_p must be"),
        (["serve", POCKET, "--set", "cache_memroy=1g"], "Did you mean 'cache_memory'"),
    ],
)
def test_errors_are_one_line(words, cause):
    (line,) = plait(*words, status=1).stderr.splitlines()
    assert line.startswith("plait: error: ") and cause in line


def test_bench_engine_reports_against_its_floor():
    flags = "--batch-size", "1,3", "--context", "40", "--steps", "4", "--prefill", "100", *SMALL
    report = json.loads(plait("bench", "engine", POCKET, *flags, "--json").stdout)
    assert [row["batch_size"] for row in report["decode"]] == [1, 3]
    one, three = report["decode"]
    assert 0 < one["floor_ms"] < three["floor_ms"]
    assert report["prefill"][0]["tokens"] == 100


def test_bench_scheduler():
    report = json.loads(plait("bench", "scheduler", "--steps", "200", "--json").stdout)
    assert report["decode"][0]["batch_size"] == 256
