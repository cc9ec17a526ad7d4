"""`plait.cache` inside another engine, as examples/own_engine.py has it."""

import random
import runpy
import subprocess
import sys

from support.places import ROOT

EXAMPLE = ROOT / "examples/own_engine.py"


def test_the_example_runs_with_numpy_alone():
    barred = "torch transformers msgspec yaml psutil xxhash tqdm".split()
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({barred}))\n"
    code += f"runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "turn 3: 209 of 310 prompt tokens cached" in done.stdout


def test_reuse_and_eviction_change_no_reply():
    toy, rng = runpy.run_path(EXAMPLE)["ToyEngine"], random.Random(0)
    engine, plain, texts = toy(), toy(reuse=False), [[]]
    for _ in range(200):
        prompt = rng.choice(texts[-6:])[: rng.choice([50, 900])] + [rng.randrange(100)] * 70
        reply, _ = engine.generate(prompt, 40)
        assert (reply, 0) == plain.generate(prompt, 40)
        texts.append(prompt + reply)
        engine.cache.check()
    assert engine.cache.totals.device > 0 < engine.cache.totals.evicted
