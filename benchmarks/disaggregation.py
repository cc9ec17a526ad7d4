"""Prefill and decode workers behind the router, beside a single engine.

  reuse     the cached share of 32 conversations x 40 turns, for each size of the pools and policy
  transfer  what fetching a long prompt adds to its first token, and how fast its bytes move

A pool of 0 runs the other role alone: prefill workers then give only first tokens.
Usage: python benchmarks/disaggregation.py reuse|transfer MODEL [flags] [engine flags]
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager

import aiohttp
from msgspec.structs import replace
from tabulate import tabulate

from plait.bench.launch import launch, launch_command
from plait.cli.flags import add_options, counts, options_from, positive

TOKEN_IDS = range(3, 256)


async def call(session, url, body=None, **headers):
    async with session.request(
        "GET" if body is None else "POST", url, json=body, headers=headers
    ) as answer:
        if answer.status != 200:
            sys.exit(f"error: {url} answered {answer.status}: {await answer.text()}")
        return await answer.json()


def completion(prompt, count):
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return fields | {"prompt": prompt, "max_tokens": count}


def start_workers(stack, model, *options):
    """Side by side, since a start is mostly waiting."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda own: stack.enter_context(launch(model, own)).url, options))


@asynccontextmanager
async def routed(session, prefills, decodes, policy):
    pools = {"prefill": prefills, "decode": decodes}
    pools = pools if prefills and decodes else {"worker": prefills + decodes}
    flags = [f"--{name}={url}" for name, urls in pools.items() for url in urls]
    with launch_command("route", "--policy", policy, "--health-interval", "0.2", *flags) as router:
        for url in decodes if prefills else ():
            while set((await call(session, f"{url}/health"))["peers"]) != set(prefills):
                await asyncio.sleep(0.1)
        # For the router's next check to see that.
        await asyncio.sleep(1)
        await call(session, f"{router.url}/v1/cache/clear", {})
        yield router.url


async def converse(session, url, args, reply_tokens):
    totals, began = [0, 0], time.perf_counter()

    async def talk(number):
        rng, history = random.Random(number), []
        for _ in range(args.turns):
            history += rng.choices(TOKEN_IDS, k=args.turn_tokens)
            body, named = completion(history, reply_tokens), {"X-Session-ID": str(number)}
            answer = await call(session, f"{url}/v1/completions", body, **named)
            totals[0] += answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            totals[1] += answer["usage"]["prompt_tokens"]
            history += answer["choices"][0]["token_ids"]
            # Clients in step would meet a round robin at the same worker every time.
            await asyncio.sleep(rng.random() / 10)

    await asyncio.gather(*map(talk, range(args.conversations)))
    return 100 * totals[0] / totals[1], time.perf_counter() - began


async def reuse(session, stack, args, options):
    roles = ["both"] + ["prefill"] * max(args.prefills) + ["decode"] * max(args.decodes)
    single, *urls = start_workers(
        stack, args.model, *(replace(options, role=role) for role in roles)
    )
    rows = [["one engine", "", "", *await converse(session, single, args, args.reply_tokens), ""]]
    for prefills, decodes, policy in itertools.product(args.prefills, args.decodes, args.policies):
        if not prefills + decodes:
            continue
        pools = urls[:prefills], urls[max(args.prefills) :][:decodes]
        async with routed(session, *pools, policy) as url:
            before = (await call(session, f"{url}/v1/cache"))["peers"]
            figures = await converse(session, url, args, args.reply_tokens if decodes else 1)
            after = (await call(session, f"{url}/v1/cache"))["peers"]
        fetches = "{} ({})".format(*(after[k] - before[k] for k in ("fetches", "failed_fetches")))
        rows.append([policy, prefills, decodes, *figures, fetches])
    return rows, ["Policy", "Prefill", "Decode", "Cached, %", "Seconds", "Fetches (failed)"]


async def transfer(session, stack, args, options):
    """The prefill worker, asked directly, is the single engine."""
    transports = dict.fromkeys(["tcp", options.transport])
    sides = [replace(options, role="decode", transport=name) for name in transports]
    prefill, *decodes = start_workers(stack, args.model, replace(options, role="prefill"), *sides)
    rng, rows = random.Random(0), []

    async def first_token(url, prompt, *cleared):
        for worker in cleared:
            await call(session, f"{worker}/v1/cache/clear", {})
        began, named = time.perf_counter(), {"X-Plait-Prefill": prefill} if url != prefill else {}
        await call(session, f"{url}/v1/completions", completion(prompt, 1), **named)
        return (time.perf_counter() - began) * 1e3

    for name, decode in zip(transports, decodes, strict=True):
        async with session.put(f"{decode}/v1/peers", json={"prefill": [prefill]}) as answer:
            answer.raise_for_status()
        runs = []
        for _ in range(1 + args.repeats):
            prompt = rng.choices(TOKEN_IDS, k=args.prompt_tokens)
            alone = await first_token(prefill, prompt, prefill)
            paired = await first_token(decode, prompt, prefill, decode)
            # The first only fetches, and the second is the same but for the fetch.
            fetch = await first_token(decode, prompt, decode) - await first_token(decode, prompt)
            runs.append((alone, paired, paired - alone, fetch))
        totals = (await call(session, f"{decode}/v1/cache"))["peers"]
        if totals["fetches"] != 2 * len(runs):
            sys.exit(f"error: not every prompt was fetched: {totals}")
        *times, fetch = map(statistics.median, zip(*runs[1:], strict=True))
        size = totals["fetched_bytes"] / totals["fetches"]
        rows.append([name, *times, size / 2**20, size / fetch / 1e6])
    return rows, ["Transport", "One engine, ms", "Pair, ms", "Added, ms", "MiB", "GB/s"]


async def measure(args):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(600)) as session:
        with ExitStack() as stack:
            options = replace(options_from(args), transport=args.transport)
            return await {"reuse": reuse, "transfer": transfer}[args.what](
                session, stack, args, options
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["reuse", "transfer"])
    add_options(parser)
    for pool in ("--prefills", "--decodes"):
        parser.add_argument(pool, type=counts, default=[2], metavar="N,...", help="workers")
    parser.add_argument(
        "--policies", type=lambda text: text.split(","), default="conversation,round-robin"
    )
    parser.add_argument("--transport", choices=["tcp", "nixl"], default="tcp")
    sizes = {"conversations": 32, "turns": 40, "turn_tokens": 200, "reply_tokens": 8}
    for name, default in (sizes | {"prompt_tokens": 32768, "repeats": 3}).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, default=default)
    print(tabulate(*asyncio.run(measure(parser.parse_args())), "github", floatfmt=".1f"))
