"""Latency, throughput and cached share of any OpenAI-compatible server."""

import random
import time
from dataclasses import dataclass, field, replace

from tqdm import tqdm

from plait.bench import client
from plait.bench.client import Json
from plait.bench.load import Chats, Driver, Prompts
from plait.bench.prompts import RandomText, random_words
from plait.bench.report import Report
from plait.bench.summary import summarize

_PROBE_WORDS = 200


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None
    api_key: str | None
    silence_seconds: float


@dataclass(frozen=True)
class Load:
    workload: Prompts | Chats
    concurrency: int
    reply_tokens: int
    seed: int
    ignore_eos: bool = False
    extra_body: Json = field(default_factory=dict)
    """Beats the usual fields. None removes one."""


def measure(target: Target, load: Load) -> Report:
    return client.run(_measure(target, load))


async def _measure(target: Target, load: Load) -> Report:
    async with client.connect(target.url, target.api_key, target.silence_seconds) as server:
        model = target.model or await server.first_model()
        driver = Driver(server, _fields(model, load), chat=isinstance(load.workload, Chats))
        text = await _probe(driver, load.workload)
        dialogues = load.workload.dialogues(random.Random(load.seed), text)
        with tqdm(total=sum(map(len, dialogues)), unit="request", leave=False, delay=1) as bar:
            began = time.process_time()
            replies = await driver.run(dialogues, load.concurrency, bar.update)
            cpu_seconds = time.process_time() - began
    summary = summarize(replies)
    return {
        "model": model,
        "workload": "chat" if driver.chat else "prompts",
        "concurrency": min(load.concurrency, len(dialogues)),
        "seed": load.seed,
        **summary,
        # Near 1, the figures are this client's limit and not the server's.
        "client_cpu_share": round(cpu_seconds / max(summary["seconds"], 1e-3), 2),
    }


def _fields(model: str, load: Load) -> Json:
    fields = {"model": model, "max_tokens": load.reply_tokens, "temperature": 0}
    fields |= ({"ignore_eos": True} if load.ignore_eos else {}) | load.extra_body
    return {name: value for name, value in fields.items() if value is not None}


async def _probe(driver: Driver, workload: Prompts | Chats) -> RandomText:
    """Untimed requests show that the server answers, and how many tokens it makes of a word."""
    if "max_tokens" in driver.fields:
        driver = replace(driver, fields=driver.fields | {"max_tokens": 1})
    if isinstance(workload, Prompts):
        if workload.token_ids:
            await driver.one([0])
            return RandomText()
        num_tokens = workload.prompt_tokens
    else:
        num_tokens = workload.history_tokens + workload.turn_tokens
    # Few enough for any context that holds the real prompts.
    count = max(1, min(_PROBE_WORDS, num_tokens // 6))
    # The difference leaves out the chat template. No prompt of the run begins with this word.
    short = await driver.one("probe")
    long = await driver.one(f"probe {random_words(random.Random(0), count)}")
    if short.usage and long.usage and long.usage.prompt_tokens > short.usage.prompt_tokens:
        return RandomText((long.usage.prompt_tokens - short.usage.prompt_tokens) / count)
    return RandomText()
