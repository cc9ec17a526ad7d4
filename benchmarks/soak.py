"""Many mixed requests, a fifth of them cancelled, against pocket-hybrid on a small cache.

Fails on a 5xx, a broken stream, a refusal, a wrong recall, memory still held by requests at the
end, or process memory that grows. Usage: python benchmarks/soak.py [--requests N] [engine flags]
"""

import argparse
import asyncio
import contextlib
import json
import random
import signal
import statistics
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp
import psutil
from tqdm import tqdm

from plait.bench import client
from plait.bench.launch import launch
from plait.cli.flags import add_options, options_from, positive, size
from plait.errors import PlaitError

POCKET = Path(__file__).parents[1] / "tests/fixtures/pocket-hybrid"
sys.path.append(str(POCKET / "recipe"))
import corpus  # noqa: E402

# Running requests fill the device tier, so earlier turns outlive the queue only on the host.
ENGINE = {"cache_memory": "18MiB", "host_cache": "64MiB", "max_batch_size": 40, "overlap": True}
CANCELLED_SHARE = 0.2
RECALL_TOKENS = 32
FIRST_SURGE, SURGE_EVERY_REQUESTS = 300, 2000
IDLE_SECONDS = 30
SAMPLES = 200
MAX_EXAMPLES = 5


def user(text):
    return {"role": "user", "content": text}


def chat(*messages, max_tokens, thinking=False, **fields):
    variables = {"enable_thinking": thinking}
    body = {"messages": messages, "max_tokens": max_tokens, "chat_template_kwargs": variables}
    return {"temperature": 0} | body | fields


def new_fact(rng):
    thing = rng.choice(corpus.THINGS)
    return corpus.fact(thing, rng.randrange(10000, 100000)), f"What is the code for {thing}?"


# A kind yields one client's requests in turn, each as its body and the answer, if that is known.


def recall(rng, thinking=False):
    fact, question = new_fact(rng)
    yield chat(user(f"{fact} {question}"), max_tokens=RECALL_TOKENS, thinking=thinking), fact


def thinking(rng):
    return recall(rng, thinking=True)


def turns(rng):
    fact, question = new_fact(rng)
    told = user(f"{fact} {corpus.prose(rng, rng.randint(0, 1))}".strip())
    yield chat(told, max_tokens=4), None
    noted = {"role": "assistant", "content": "Noted."}
    yield chat(told, noted, user(question), max_tokens=RECALL_TOKENS), fact


def completion(rng):
    body = {"prompt": corpus.prose(rng, 1), "max_tokens": rng.randint(1, 8), "top_p": 0.9}
    yield body | {"seed": rng.getrandbits(32)}, None


def choices(rng):
    story = user(f"Tell me a story about the {rng.choice(corpus.THINGS)}.")
    yield chat(story, max_tokens=5, n=2, temperature=1, seed=rng.getrandbits(32)), None


def stop(rng):
    first = rng.randrange(90)
    count = user(f"Count from {first} to {first + 9}.")
    yield chat(count, max_tokens=12, stop=[f", {first + 1}", "never"]), None


def logprobs(rng):
    copy = user(f"Repeat: {rng.choice(corpus.EXOTIC)} {rng.choice(corpus.THINGS)}")
    yield chat(copy, max_tokens=6, logprobs=True, top_logprobs=rng.randint(0, 5)), None


def tools(rng):
    add = f"Add {rng.randrange(100)} and {rng.randrange(100)}."
    asked = user(rng.choice([add, f"What is the weather in {rng.choice(corpus.CITIES)}?"]))
    yield chat(asked, max_tokens=48, tools=corpus.TOOLS), None


def schema(rng):
    # Each differs, so that whatever is kept per schema would show as growth.
    number = {"type": "integer", "minimum": 0, "maximum": rng.randrange(9, 10000)}
    shape = {"type": "object", "properties": {"a": number}, "required": ["a"]}
    named = {"name": "answer", "schema": shape | {"additionalProperties": False}}
    wanted = {"type": "json_schema", "json_schema": named}
    yield chat(user("Count from 3 to 5."), max_tokens=12, response_format=wanted), None


def surge(rng):
    """Replies that together outgrow the cache. Short ones end too soon ever to be preempted."""
    prompts = [corpus.prose(rng, 1) for _ in range(ENGINE["max_batch_size"])]
    return {"prompt": prompts, "max_tokens": 100, "ignore_eos": True, "stream": True}


# The costly kinds are rare, to keep the run short.
WEIGHTS = {
    recall: 12,
    thinking: 4,
    turns: 14,
    completion: 40,
    choices: 8,
    stop: 10,
    logprobs: 16,
    tools: 2,
    schema: 4,
}
KINDS = {kind.__name__: kind for kind in WEIGHTS}


class Soak:
    def __init__(self, server, connection, args):
        self.server, self.connection, self.args = server, connection, args
        self.sent, self.cancelled = Counter(), Counter()
        self.errors = defaultdict(list)
        self.num_recalls, self.num_recalls_from_cache, self.surprises = 0, 0, []
        self.resident_bytes = defaultdict(list)
        self.num_ended = 0
        self.latest_seconds = 0.1
        self.bar = tqdm(total=args.requests, unit="request", mininterval=5)

    async def keep_asking(self, rng):
        kinds = self.args.kinds
        while True:
            (kind,) = rng.choices(kinds, [WEIGHTS[kind] for kind in kinds])
            for body, answer in kind(rng):
                if self.sent.total() == self.args.requests:
                    return
                if self.sent.total() % SURGE_EVERY_REQUESTS == FIRST_SURGE:
                    self.sent["surge"] += 1
                    await self.ask(rng, surge(rng), None, cancelled=False)
                    self.count_end()
                    break
                self.sent[kind.__name__] += 1
                streamed, cancelled = rng.random() < 0.5, rng.random() < CANCELLED_SHARE
                await self.ask(rng, body | {"stream": streamed}, answer, cancelled)
                self.count_end()

    async def ask(self, rng, body, answer, cancelled):
        began = time.perf_counter()
        try:
            if cancelled:
                self.cancelled[await self.cancel(rng, body)] += 1
                return
            text, usage = await self.complete(body)
        except Failed as error:
            self.errors[error.status].append({"error": str(error), "request": body})
            return
        self.latest_seconds = time.perf_counter() - began
        if answer:
            self.num_recalls += 1
            follows_up = len(body["messages"]) > 1
            # Every chat shares its first few tokens; the fact lies beyond a third of the prompt.
            cached = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
            self.num_recalls_from_cache += follows_up and cached > 1 / 3
            if text.strip() != answer:
                self.surprises.append((body, text))

    @contextlib.asynccontextmanager
    async def post(self, body):
        """Leaving before the response has ended drops the connection."""
        if body["stream"]:
            body = body | {"stream_options": {"include_usage": True}}
        url = self.connection.url_for(body)
        try:
            async with self.connection.session.post(url, json=body) as response:
                if response.status != 200:
                    raise Failed(response.status, client.error_message(await response.read()))
                yield response
        except (aiohttp.ClientError, json.JSONDecodeError) as error:
            raise Failed("broken", repr(error)) from error

    async def complete(self, body):
        """The first choice's content, and the usage."""
        async with self.post(body) as response:
            if body["stream"]:
                parts = [chunk async for chunk in chunks(response)]
            else:
                parts = [await response.json()]
        found = [choice for part in parts for choice in part["choices"]]
        ended = sorted(choice["index"] for choice in found if choice.get("finish_reason"))
        num_prompts = len(body["prompt"]) if isinstance(body.get("prompt"), list) else 1
        if ended != list(range(num_prompts * body.get("n", 1))) or not parts[-1].get("usage"):
            raise Failed("broken", f"The usage is missing, or not each choice ended once: {parts}")
        messages = [c.get("delta") or c.get("message") or {} for c in found if c["index"] == 0]
        return "".join(message.get("content") or "" for message in messages), parts[-1]["usage"]

    async def cancel(self, rng, body):
        """Returns the moment at which the client left."""
        moment = rng.choice(["on arrival", "while waiting", "mid-stream"])
        if moment == "mid-stream":
            remaining = rng.randint(1, 3)
            # The reply must outlast the client.
            body = body | {"stream": True, "max_tokens": 64, "ignore_eos": True}
            async with self.post(body) as response, contextlib.aclosing(chunks(response)) as stream:
                async for _ in stream:
                    if not (remaining := remaining - 1):
                        return moment
            return "too late"
        longest_seconds = 0.02 if moment == "on arrival" else self.latest_seconds
        try:
            async with asyncio.timeout(rng.uniform(0, longest_seconds)):
                await self.complete(body)
        except TimeoutError:
            return moment
        return "too late"

    def count_end(self):
        self.num_ended += 1
        self.bar.update()
        if self.num_ended % max(1, self.args.requests // SAMPLES) == 0:
            for name, own in (("front", [self.server.front]), ("engine", self.server.engines)):
                if not all(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in own):
                    raise PlaitError(f"The {name} process has died.")
                self.resident_bytes[name].append(sum(p.memory_info().rss for p in own))

    async def cache(self, method="GET", path=""):
        url = f"{self.connection.url}/cache{path}"
        async with self.connection.session.request(method, url) as response:
            if response.status != 200:
                raise PlaitError(f"{url}: {client.error_message(await response.read())}")
            return await response.json()

    async def idle_cache(self):
        deadline = time.monotonic() + IDLE_SECONDS
        while is_busy(stats := await self.cache()) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        return stats

    async def wrong_recalls(self):
        """The model errs now and then by itself. Only what it does not repeat alone is wrong."""
        wrong = []
        for index, (body, text) in enumerate(self.surprises):
            await self.cache("POST", "/clear")
            alone, _ = await self.complete(body | {"cache_salt": f"alone-{index}"})
            if alone != text:
                wrong.append({"request": body, "under_load": text, "alone": alone})
        return wrong


class Failed(PlaitError):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


async def chunks(response):
    done = False
    async for line in response.content:
        if line.strip() == b"data: [DONE]":
            done = True
        elif line.startswith(b"data:"):
            if "error" in (chunk := json.loads(line[5:])):
                raise Failed("in stream", client.error_message(line[5:]))
            yield chunk
    if not done:
        raise Failed("broken", "The stream ended without [DONE].")


def is_busy(stats):
    return stats["running_requests"] + stats["waiting_requests"] + stats["transfers"] > 0


def engine_cpu_seconds(server):
    return sum(sum(process.cpu_times()[:2]) for process in server.engines)


def second_and_last_quarter(samples):
    """The first quarter is left for pools and allocators to fill."""
    quarter = len(samples) // 4 or 1
    return statistics.median(samples[: 2 * quarter][-quarter:]), statistics.median(
        samples[-quarter:]
    )


async def soak(server, args):
    async with client.connect(server.url) as connection:
        run, began = Soak(server, connection, args), time.perf_counter()
        cpu_seconds = -engine_cpu_seconds(server)
        with run.bar:
            rngs = [random.Random(f"{args.seed}/{index}") for index in range(args.clients)]
            await asyncio.gather(*map(run.keep_asking, rngs))
        seconds, stats = time.perf_counter() - began, await run.idle_cache()
        cpu_seconds += engine_cpu_seconds(server)
        wrong = await run.wrong_recalls()
    active_bytes = sum(tier["active_bytes"] for tier in stats["tiers"].values())
    memory = {name: second_and_last_quarter(own) for name, own in run.resident_bytes.items()}
    refusals = {status for status in run.errors if status in range(400, 500)}
    return {
        "requests": run.sent.total(),
        "clients": args.clients,
        "seconds": round(seconds, 1),
        "engine_cpu_seconds": round(cpu_seconds, 1),
        "kinds": run.sent,
        "cancelled": run.cancelled,
        "errors": {
            status: {"count": len(own), "examples": own[:MAX_EXAMPLES]}
            for status, own in run.errors.items()
        },
        "recall": {
            "checked": run.num_recalls,
            "from_an_earlier_turn_in_the_cache": run.num_recalls_from_cache,
            "wrong_alone_too": len(run.surprises) - len(wrong),
            "wrong": len(wrong),
            "examples": wrong[:MAX_EXAMPLES],
        },
        "cache": {
            name: stats[name] for name in ("prompt_tokens", "generated_tokens", "preemptions")
        }
        | {"active_bytes": active_bytes},
        "resident_mib": {
            name: {
                "second_quarter": round(early / 2**20, 1),
                "last_quarter": round(late / 2**20, 1),
            }
            for name, (early, late) in memory.items()
        },
        "checks": {
            "no_5xx_or_broken_stream": run.errors.keys() == refusals,
            "no_refusal": not refusals,
            "no_traceback_in_the_log": "Traceback" not in server.log.read_text(errors="replace"),
            "no_wrong_recall": not wrong,
            "zero_active_bytes": active_bytes == 0 and not is_busy(stats),
            "flat_memory": all(late - early <= args.max_growth for early, late in memory.values()),
        },
    }


def kinds(text):
    for name in set(text.split(",")) - KINDS.keys():
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(KINDS)}")
    return [KINDS[name] for name in text.split(",")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--requests", type=positive, default=20000)
    add("--clients", type=positive, default=256)
    add("--kinds", type=kinds, default=list(WEIGHTS), help=f"default: {','.join(KINDS)}")
    add("--seed", type=int, default=0)
    add("--max-growth", type=size, default="16MiB", metavar="SIZE", help="of each process")
    add_options(parser, model=False)
    parser.set_defaults(**ENGINE)
    args = parser.parse_args()
    # Unwinds like Ctrl-C, so that the server is stopped.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        with launch(str(POCKET / "model"), options_from(args)) as server:
            report = client.run(soak(server, args))
            print(json.dumps(report, indent=2))
            if failed := [name for name, passed in report["checks"].items() if not passed]:
                raise PlaitError(f"These checks failed: {', '.join(failed)}.")
    except PlaitError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
