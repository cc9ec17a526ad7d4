"""What the scheduling policy gains and costs, on a shape with random weights.

Usage: python benchmarks/scheduling.py blocking|throughput [--shape SHAPE] [FLAG OF THE ENGINE ...]
       python benchmarks/scheduling.py agents FOLDER [--shape SHAPE] [FLAG OF THE ENGINE ...]

Each part prints one JSON object.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shapes import SHAPES, vocab_size_of, write_shape

from plait.bench.launch import launch_command
from plait.bench.steady import Workload
from plait.bench.synthetic_tokenizer import write_tokenizer
from plait.cli.flags import add_options, options_from, positive, positives
from plait.config.checkpoint import Checkpoint
from plait.errors import PlaitError
from plait.sim.conversations import read_conversations

COMPARED = "requests", "prompt_tokens", "requests_per_s", "hit_rate"
COMPARED += "first_token_ms", "inter_token_ms"


def start(model, flags, for_batches=False):
    from plait.build import start_engine

    parser = argparse.ArgumentParser(prog="scheduling.py", allow_abbrev=False)
    add_options(parser)
    options = options_from(parser.parse_args([str(model), *flags]))
    started = start_engine(Checkpoint.open(str(model), options), options, for_batches=for_batches)
    # As a server does: a full collection takes as long as a step.
    gc.freeze()
    return Workload(started.engine, started.info.vocab_size)


def seconds_for(work, requests):
    work.engine.clear_cache()
    began = time.perf_counter()
    for request in requests:
        work.engine.scheduler.add(request)
    work.drain()
    return time.perf_counter() - began


def beside_streams(work, args):
    """Short prompts come one at a time all through the long one, whose chunks grow dearer."""
    engine, now = work.engine, time.perf_counter
    engine.clear_cache()
    streams = work.start_decoding(args.streams, args.context)
    work.decode(args.streams, args.context, 16)
    long = work.request(args.long_tokens, 1)
    engine.scheduler.add(long)
    began = now()
    last_token_at, sent_at = dict.fromkeys(streams, began), {long.id: began}
    waits, stall, next_at = {}, 0.0, began
    while sent_at:
        step_began, progress = now(), engine.step()
        for key in progress.request_ids.tolist() if progress else ():
            if key in streams:
                stall, last_token_at[key] = max(stall, now() - last_token_at[key]), now()
            else:
                waits[key] = now() - sent_at.pop(key)
        if sent_at.keys() == {long.id} and now() >= next_at:
            short = work.request(args.short_tokens, 1)
            engine.scheduler.add(short)
            # It could have arrived at any time during the step that has just ended.
            sent_at[short.id] = max(next_at, step_began)
            next_at = now() + args.short_every
    stall = max(stall, now() - min(last_token_at.values()))
    work.drain(abort=list(streams))
    return waits.pop(long.id), list(waits.values()), stall


def blocking(args, model, flags):
    work = start(model, flags)
    seconds_for(work, [work.request(args.long_tokens // 8, 1)])
    alone = seconds_for(work, [work.request(args.long_tokens, 1)])
    beside, shorts, stall = beside_streams(work, args)
    return {
        "short_first_token_ms": [round(one * 1e3) for one in shorts],
        "longest_stall_ms": round(stall * 1e3),
        "long_alone_seconds": round(alone, 3),
        "long_beside_seconds": round(beside, 3),
        "long_slowdown": round(beside / alone, 3),
    }


def throughput(args, model, flags):
    """Both engines stay loaded and take turns, so that a drifting GPU favours neither."""
    works = {"default": start(model, flags), "policy_off": start(model, flags, for_batches=True)}

    def run(name, count, length):
        work = works[name]
        return seconds_for(work, [work.request(length, args.reply_tokens) for _ in range(count)])

    for name in works:
        run(name, 8, min(args.prompt_tokens))
    runs = []
    for length in args.prompt_tokens:
        count, seconds = max(2, args.total_tokens // length), {name: [] for name in works}
        for name in (*works, *reversed(works)):
            seconds[name].append(round(run(name, count, length), 3))
        ratio = round(sum(seconds["policy_off"]) / sum(seconds["default"]), 4)
        runs.append(
            {"prompt_tokens": length, "requests": count, "seconds": seconds, "ratio": ratio}
        )
    return {"runs": runs}


def plait(*words):
    command = [sys.executable, "-m", "plait", *map(str, words), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise PlaitError(f"plait {words[0]} failed.")
    report = json.loads(done.stdout)
    return {key: report[key] for key in COMPARED}


def agents(args, model, flags):
    # So that a bad folder stops the run before a model loads.
    read_conversations(args.folder, args.divide_tokens)
    write_tokenizer(model, vocab_size_of(model))
    load = ["--concurrency", args.concurrency, "--max-turns", args.max_turns]
    load += ["--divide-tokens", args.divide_tokens, "--divide-pauses", args.divide_pauses]
    report = {"predicted": {}, "measured": {}}
    for name, max_wait in (("default", 120 / args.divide_pauses), ("arrival_order", 0)):
        own = *flags, "--max-wait", str(max_wait)
        replay = "replay", args.folder, "--model", model, "--gpu", args.gpu
        report["predicted"][name] = plait(*replay, *load, *own)
        if not args.predict_only:
            with launch_command("serve", str(model), *own) as server:
                bench = "bench", "serve", server.url, "--trace", args.folder
                report["measured"][name] = plait(*bench, *load)
    rates = {
        kind: {name: run["requests_per_s"] for name, run in runs.items()}
        for kind, runs in report.items()
        if runs
    }
    return report | {
        "gain": {
            kind: round(own["default"] / own["arrival_order"], 3) for kind, own in rates.items()
        },
        "predicted_over_measured": {
            name: round(rates["predicted"][name] / rate, 3)
            for name, rate in rates.get("measured", {}).items()
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parts = parser.add_subparsers(required=True)

    def part(run, about, cache_memory, **counts):
        own = parts.add_parser(run.__name__, help=about, allow_abbrev=False)
        own.set_defaults(run=run)
        own.add_argument("--shape", choices=SHAPES, default="9B")
        own.add_argument("--cache-memory", default=cache_memory, metavar="SIZE")
        for name, default in counts.items():
            flag = f"--{name.replace('_', '-')}"
            own.add_argument(flag, type=positive, default=default, metavar="N", help=f"{default}")
        return own.add_argument

    sizes = {"long_tokens": 131072, "short_tokens": 200, "streams": 16, "context": 1024}
    add = part(blocking, "a long prompt beside streams and short prompts", "16GiB", **sizes)
    add("--short-every", type=float, default=2.0, metavar="SECONDS")
    sizes = {"total_tokens": 131072, "reply_tokens": 64}
    add = part(throughput, "equal requests, with the policy and without", "16GiB", **sizes)
    add("--prompt-tokens", type=positives, default=[1024, 8192], metavar="N,...")
    sizes = {"concurrency": 16, "divide_tokens": 4, "divide_pauses": 10, "max_turns": 130}
    add = part(
        agents, "conversations through a server, beside replay's prediction", "7GiB", **sizes
    )
    add("folder", type=Path)
    add("--gpu", default="H100", help="whose rates replay takes")
    add("--predict-only", action="store_true", help="to choose sizes without a GPU")
    args, flags = parser.parse_known_args()
    flags += ["--load-format", "dummy", "--cache-memory", args.cache_memory]
    with tempfile.TemporaryDirectory() as folder:
        try:
            report = args.run(args, write_shape(args.shape, folder), flags)
        except PlaitError as error:
            sys.exit(f"error: {error}")
    print(json.dumps({"part": args.run.__name__, "shape": args.shape} | report))


if __name__ == "__main__":
    main()
