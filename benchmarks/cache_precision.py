"""What smaller caches cost, on the CPU: greedy replies scored again by transformers in float32.

Usage: python benchmarks/cache_precision.py
"""

import sys
import tempfile
from pathlib import Path

import torch
from tabulate import tabulate

from plait import LLM

# transformers would take this folder's kernels.py for the package of that name.
sys.path.pop(0)
sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import tiny_models
from support.engines import expected_logits, greedy, tokens
from support.places import POCKET, SMOLLM2

REPLY_TOKENS = 256
TOPICS = "a lighthouse keeper", "how a cache works", "baking bread", "the phases of the moon"
KV = [{"kv_dtype": "fp8"}]
STATES = [{"state_dtype": "float16"}, {"state_dtype": "bfloat16"}]


def measure(model, chat, options):
    llm = LLM(model, device="cpu", dtype="float32", cache_memory="256MiB", **options)
    if chat:
        chats = [[{"role": "user", "content": f"Write at length about {t}."}] for t in TOPICS]
        results = llm.chat(chats, greedy(REPLY_TOKENS))
    else:
        results = llm.generate([tokens(256, seed) for seed in range(4)], greedy(REPLY_TOKENS))
    llm.close()
    errors, agreed = [], []
    for result in results:
        reply = result.outputs[0]
        wanted = expected_logits(model, result.prompt_token_ids, reply.token_ids).log_softmax(-1)
        for token, found, want in zip(reply.token_ids, reply.logprobs, wanted, strict=True):
            errors.append(abs(found[token].logprob - float(want[token])))
            agreed.append(int(want.argmax()) == token)
    return {
        "mean error": sum(errors) / len(errors),
        "largest error": max(errors),
        "same token": f"{sum(agreed) / len(agreed):.1%}",
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        latent = tiny_models.make("deepseek_v3", f"{folder}/latent", first_k_dense_replace=2)
        mamba = tiny_models.make("falcon_h1", f"{folder}/mamba")
        rows = [
            {"model": name, "option": options or "none"} | measure(model, chat, options)
            for name, model, chat, choices in (
                ("SmolLM2-135M", SMOLLM2, True, KV),
                ("pocket-hybrid", POCKET, True, KV + STATES),
                ("random DeepSeek-V3", latent, False, KV),
                ("random Falcon-H1", mamba, False, KV + STATES),
            )
            for options in ({}, *choices)
        ]
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".2g"))
