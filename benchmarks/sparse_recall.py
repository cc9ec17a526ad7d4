"""pocket-hybrid's recall at 8k tokens under sparse attention, beside the sparsity reached.

Usage: python benchmarks/sparse_recall.py [QUESTIONS]
"""

import sys
from pathlib import Path

from plait import LLM

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.places import POCKET
from support.recall import recall_share

LENGTH = 8192
SETUPS = [
    {},
    *(
        {"sparse_attention": "skip_softmax", "skip_softmax_factor": f}
        for f in (10, 100, 1000, 8000)
    ),
    {"sparse_attention": "rocket"},
    {"sparse_attention": "rocket", "rocket_prompt_budget": 512},
]


def sparsity(llm):
    options = llm.options
    if options.sparse_attention == "skip_softmax":
        seen, skipped = llm._engine.executor.sparse.skipping.tiles.tolist()
        return f"{skipped / seen:.0%} of tiles skipped"
    if options.sparse_attention == "rocket":
        attended = options.rocket_topk * options.rocket_page_size
        freed = 1 - options.rocket_prompt_budget / LENGTH
        return f"{freed:.0%} of KV freed, {1 - attended / LENGTH:.0%} not attended to"
    return "dense"


if __name__ == "__main__":
    for setup in SETUPS:
        with LLM(POCKET, cache_memory="512MiB", max_batch_size=8, **setup) as llm:
            share = recall_share(llm, int(sys.argv[1]) if sys.argv[1:] else 100, LENGTH)
            print(f"{setup}: recall {share:.0%}, {sparsity(llm)}", flush=True)
