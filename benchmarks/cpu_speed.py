"""Greedy generation on a CPU: plait against transformers' `generate`, in one process.

    python benchmarks/cpu_speed.py --threads 2

Both sides have the same threads, dtype and prompts, and are timed from token ids to the last new
token. transformers gets the prompts as one batch with no padding, and keeps its default cache and
attention. plait keeps its defaults too, and its prefix cache is emptied before each run.
"""

import argparse
import json
import pydoc_data.topics
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from plait import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
WARM_UP_TOKENS = 4

Tokens = list[list[int]]
Generate = Callable[[Tokens, int], Tokens]


def make_prompts(model: str, count: int, length: int) -> Tokens:
    """Passages of Python's own manual: real prose that needs no download."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    text = " ".join(" ".join(dict.fromkeys(pydoc_data.topics.topics.values())).split())
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    # No two begin alike, since the cache would reuse even one token.
    passages = {
        tokens[at]: tokens[at : at + length] for at in range(0, len(tokens) - length, length)
    }
    if len(passages) < count:
        raise ValueError(f"The text has only {len(passages)} passages of {length} tokens.")
    return list(passages.values())[:count]


def with_plait(llm: LLM) -> Generate:
    def generate(prompts: Tokens, count: int) -> Tokens:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        results = llm.generate(prompts, params)
        if any(result.num_cached_tokens for result in results):
            raise RuntimeError("A prompt hit the prefix cache, so the comparison is unfair.")
        return [list(result.outputs[0].token_ids) for result in results]

    return generate


def with_transformers(model: str, dtype: str) -> Generate:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    # As `ignore_eos` does. `min_new_tokens` would forbid the token, and so change the text.
    loaded.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompts: Tokens, count: int) -> Tokens:
        ids = torch.tensor(prompts)
        whole = loaded.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count
        )
        return whole[:, ids.shape[1] :].tolist()

    return generate


def compare(
    llm: LLM, rival: Generate, prompts: Tokens, new_tokens: int, rounds: int, clock: str
) -> dict[str, Any]:
    sides, now = {"plait": with_plait(llm), "transformers": rival}, CLOCKS[clock]
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    same = len(prompts)
    llm.clear_cache()
    for generate in sides.values():
        generate(prompts, WARM_UP_TOKENS)
    for index in range(rounds):
        llm.clear_cache()
        replies = []
        # Each side goes first in turn, so that a drift in the machine's speed favours neither.
        for name in sorted(sides, reverse=bool(index % 2)):
            began = now()
            replies.append(sides[name](prompts, new_tokens))
            seconds[name].append(now() - began)
            print(f"{len(prompts)} at once, {name}: {seconds[name][-1]:.2f} s", file=sys.stderr)
        pairs = zip(*replies, strict=True)
        same = min(same, sum(one == other and len(one) == new_tokens for one, other in pairs))
    medians = {name: statistics.median(own) for name, own in seconds.items()}
    return {
        "concurrency": len(prompts),
        "speedup": medians["transformers"] / medians["plait"],
        "same_tokens": same == len(prompts),
        "same_replies": same,
        "tokens_per_second": {name: len(prompts) * new_tokens / s for name, s in medians.items()},
        "seconds": seconds,
    }


def measure(
    model: str = MODEL,
    *,
    concurrency: Sequence[int] = (1, 16),
    threads: int | None = None,
    dtype: str = "float32",
    prompt_tokens: int = 128,
    new_tokens: int = 128,
    rounds: int = 3,
    clock: str = "wall",
) -> dict[str, Any]:
    """The settings, and under "results" an entry for each concurrency."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        rival, results = with_transformers(model, dtype), []
        with LLM(model, device="cpu", dtype=dtype) as llm:
            for count in concurrency:
                prompts = make_prompts(model, count, prompt_tokens)
                results.append(compare(llm, rival, prompts, new_tokens, rounds, clock))
    finally:
        torch.set_num_threads(before)
    return {
        "model": model,
        "threads": threads or before,
        "dtype": dtype,
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "clock": clock,
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "results": results,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--model")
    parser.add_argument("--concurrency", type=int, nargs="+")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--prompt-tokens", type=int)
    parser.add_argument("--new-tokens", type=int)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--clock", choices=CLOCKS, help="cpu suits one thread on a busy machine")
    report = measure(**vars(parser.parse_args()))
    print(json.dumps(report, indent=2))
    # In 16 bits, rounding alone is enough to part two greedy replies.
    if report["dtype"] == "float32" and not all(own["same_tokens"] for own in report["results"]):
        sys.exit("The two sides produced different tokens.")


if __name__ == "__main__":
    main()
