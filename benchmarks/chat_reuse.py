"""Share of the prompts of turns 2 to 4 that is reused, in plait and, where installed, in vLLM.

64 chats of 4 turns, one request at a time, with Qwen3-Next-80B's cache sizes and no model.
Usage: python benchmarks/chat_reuse.py [GIB ...]
"""

import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tabulate import tabulate

from plait.sim.workloads import Chats

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import traffic

TURNS = list(Chats())
TOTAL = sum(len(turn.prompt) for turn in TURNS if turn.is_follow_up)


def with_vllm(gib, **options):
    import vllm_cache

    engine = vllm_cache.Engine(vllm_cache.make_config(options, 8192), int(gib * 2**30))
    hits = [engine.serve(turn.prompt.tolist(), [0] * turn.reply_length) for turn in TURNS]
    return sum(hit for hit, turn in zip(hits, TURNS, strict=True) if turn.is_follow_up)


def bound(_):
    """All of the previous turn but the reply's last token, which was never computed."""
    earlier = TURNS[: -Chats().conversations]
    return sum(len(turn.prompt) + turn.reply_length - 1 for turn in earlier)


if __name__ == "__main__":
    budgets = [float(word) for word in sys.argv[1:]] or [4, 8, 64]
    caches = {
        "bound": bound,
        "plait": lambda gib: traffic.run(TURNS, gib).follow_ups.cached,
        "plait, --policy lru": lambda gib: traffic.run(TURNS, gib, "lru").follow_ups.cached,
    }
    if find_spec("vllm"):
        name = f"vLLM {version('vllm')}"
        caches[f"{name}, defaults"] = lambda gib: with_vllm(gib, prefix_cache_retention_interval=0)
        caches[f"{name}, 16-token match unit"] = lambda gib: with_vllm(
            gib, prefix_cache_retention_interval=0, prefix_match_unit=16
        )
    else:
        print("vLLM is not installed, so only plait is measured.", file=sys.stderr)
    rows = [[name, *(100 * run(gib) / TOTAL for gib in budgets)] for name, run in caches.items()]
    print(tabulate(rows, ["", *(f"{gib:g} GiB" for gib in budgets)], "github", floatfmt=".1f"))
