"""What drafts and sampling cost and gain, on shapes with random weights.

Usage: python benchmarks/decoding.py [SHAPE ...] [--parts PART,...] [FLAG OF THE ENGINE ...]

Random weights accept nothing, so acceptance is FORCED: to 3 tokens a step, or to 1.
The contexts that timing starts from are filled with noise. Each figure is a line of JSON.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np
from filling import random_contexts
from shapes import SHAPES, vocab_size_of, write_shape
from targets import plait_bench

from plait.bench.launch import launch_command
from plait.bench.speculation import force_acceptance
from plait.bench.steady import Workload
from plait.bench.synthetic_tokenizer import write_tokenizer
from plait.build import build_engine
from plait.cli.flags import add_options, options_from, positive
from plait.config.checkpoint import Checkpoint
from plait.errors import PlaitError
from plait.scheduler.request import Sampling
from plait.scheduler.step_times import StepTimes

PARTS = "steps", "agents", "sampling", "start", "latent"
# So that its agents, and its largest batch, fit in 80 GB.
OWN_FLAGS = {"27B-FP8": ["--kv-dtype", "fp8", "--max-batch-size", "64"]}
STEPS = (1, 2048), (8, 65536), (64, 2048)
SAMPLINGS = {
    "greedy": Sampling(),
    "top_p": Sampling(1.0, top_p=0.95),
    "top_k_top_p_presence": Sampling(1.0, 20, 0.95, presence_penalty=1.5),
}
AGENTS, AGENT_CONTEXT = 16, 65536
FORCED_TOKENS = 3


class Bench:
    """One engine, whose token counts are all divided by `divisor`."""

    def __init__(self, model, flags, divisor):
        parser = argparse.ArgumentParser(prog="decoding.py", allow_abbrev=False)
        add_options(parser)
        options = options_from(parser.parse_args([str(model), *flags]))
        self.built = build_engine(Checkpoint.open(str(model), options), options)
        self.engine, self.divisor = self.built.engine, divisor
        self.work = Workload(self.engine, self.built.info.vocab_size)
        self._histories = []

    def step_ms(self, batch, context, sampling=None, steps=32):
        context = max(1, context // self.divisor)
        with random_contexts(self.built):
            running = self.work.start_decoding(batch, context, sampling)
        self.work.decode(batch, context, 8)
        began = time.perf_counter()
        self.work.decode(batch, context, steps)
        seconds = time.perf_counter() - began
        self.work.drain(abort=list(running))
        return seconds / steps * 1e3

    def agent_tokens_per_s(self, num_turns):
        """Each has its context cached, then takes turns of about 1,500 new and 400 made tokens."""
        engine, work, rng = self.engine, self.work, np.random.default_rng(1)
        if not self._histories:
            engine.clear_cache()
        while len(self._histories) < AGENTS:
            with random_contexts(self.built):
                engine.add(request := work.request(AGENT_CONTEXT // self.divisor, 1))
                work.drain()
            self._histories.append(request.prompt)
        # Drawn beforehand, so that every run has the same work in whatever order turns end.
        sizes = rng.integers((500, 100), (2500, 700), (AGENTS, num_turns, 2)) // self.divisor + 2
        live, known = {}, 0

        def send(history, turns):
            nonlocal known
            request = work.request(*map(int, turns[0]))
            request = replace(request, prompt=np.concatenate([history, request.prompt]))
            engine.add(request)
            live[request.id] = request.prompt, [], turns[1:]
            known += len(history) - 1

        # Until it has timed a prompt, it takes larger chunks. Every run must start alike.
        engine.scheduler.policy.times = StepTimes()
        began, cached = time.perf_counter(), engine.cache.totals.cached
        for history, turns in zip(self._histories, sizes, strict=True):
            send(history, turns)
        while live:
            if progress := engine.step():
                for key, token in zip(progress.request_ids, progress.tokens, strict=True):
                    live[key][1].append(token)
                for prompt, reply, turns in map(live.pop, progress.finished):
                    if len(turns):
                        send(np.concatenate([prompt, reply]), turns)
        seconds = time.perf_counter() - began
        work.drain()
        if engine.cache.totals.cached - cached < 0.999 * known:
            raise PlaitError("The agents' contexts do not all fit in the cache.")
        return sizes[..., 1].sum() / seconds

    def close(self):
        self.engine.close()
        gc.collect()


def start_seconds(model, flags):
    """Of a second start, when the first has compiled every kernel and module."""
    write_tokenizer(model, vocab_size_of(model))
    for _ in range(2):
        began = time.perf_counter()
        with launch_command("serve", str(model), *flags):
            seconds = time.perf_counter() - began
    return seconds


def figures(model, parts, flags, divisor, num_turns):
    """Each is a name and its fields. The two engines are loaded one after the other."""
    steps = STEPS * ("steps" in parts)
    if set(parts) - {"start", "latent"}:
        plain = Bench(model, flags, divisor)
        plain_ms = [plain.step_ms(*case) for case in steps]
        if "sampling" in parts:
            batch = plain.built.info.max_batch_size
            yield "plain step", {"batch": batch, "context": 2048, "ms": plain.step_ms(batch, 2048)}
            times = {name: plain.step_ms(batch, 256, own) for name, own in SAMPLINGS.items()}
            for name, ms in times.items():
                yield name, {"batch": batch, "ms": ms, "over_greedy": ms / times["greedy"]}
        plain_rate = "agents" in parts and plain.agent_tokens_per_s(num_turns)
        plain.close()
    if steps or "agents" in parts:
        drafting = Bench(model, [*flags, "--speculate", "mtp"], divisor)
        force_acceptance(drafting.built, FORCED_TOKENS)
        for (batch, context), base in zip(steps, plain_ms, strict=True):
            ms = drafting.step_ms(batch, context)
            yield (
                "step with drafts",
                {"batch": batch, "context": context, "ms": ms, "in_plain": ms / base},
            )
        for forced in (FORCED_TOKENS, 1) if plain_rate else ():
            force_acceptance(drafting.built, forced, always_drafts=False)
            rate = drafting.agent_tokens_per_s(num_turns)
            yield (
                "agents",
                {"forced_tokens": forced, "tokens_per_s": rate, "over_plain": rate / plain_rate},
            )
        drafting.close()
    if "start" in parts:
        yield "second start", {"seconds": start_seconds(model, flags)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--parts", type=lambda text: text.split(","), default=PARTS)
    parser.add_argument("--layers", type=positive, help="cut each model to this many")
    parser.add_argument("--divide-tokens", type=positive, default=1, metavar="N")
    parser.add_argument("--turns", type=positive, default=2, help="of each agent")
    args, flags = parser.parse_known_args()
    for name in {*args.shapes, *args.parts} - {*SHAPES, *PARTS}:
        parser.error(f"{name!r} is neither a shape nor one of {', '.join(PARTS)}")
    flags += ["--load-format", "dummy"]
    with tempfile.TemporaryDirectory() as folder:
        for shape in args.shapes or ("9B", "27B-FP8", "35B-A3B-FP8"):
            model, own = write_shape(shape, folder, args.layers), OWN_FLAGS.get(shape, []) + flags
            try:
                for name, fields in figures(model, args.parts, own, args.divide_tokens, args.turns):
                    rounded = {key: round(value, 3) for key, value in fields.items()}
                    print(json.dumps({"shape": model.name, "figure": name} | rounded), flush=True)
            except PlaitError as error:
                sys.exit(f"error: {error}")
    if "latent" in args.parts:
        (summary,) = plait_bench("attention", "--heads", "mla")["summary"]
        speed = {"cells": summary["cells"], "over_flashinfer": summary["flashinfer_mean"]}
        print(json.dumps({"figure": "latent attention over FP8"} | speed))


if __name__ == "__main__":
    main()
