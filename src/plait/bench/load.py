"""Drives a server with a fixed number of clients, each sending as soon as it has its reply."""

import asyncio
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from plait.bench.client import Client, Failure, Json, Reply
from plait.bench.prompts import RandomText, random_token_ids
from plait.errors import PlaitError

Dialogue = Sequence[str | list[int]]
"""What one client says, turn by turn."""

# These say "not now". Any other 4xx would meet every request alike.
_BUSY_STATUSES = (408, 429)


@dataclass(frozen=True)
class Prompts:
    """Unrelated prompts, sent to /v1/completions."""

    requests: int
    prompt_tokens: int
    token_ids: int | None
    """Send ids below this in place of text."""

    def dialogues(self, rng: random.Random, text: RandomText) -> list[Dialogue]:
        length, vocab_size = self.prompt_tokens, self.token_ids
        return [
            [random_token_ids(rng, length, vocab_size) if vocab_size else text(rng, length)]
            for _ in range(self.requests)
        ]


@dataclass(frozen=True)
class Chats:
    """Unrelated conversations. The history comes with the first turn."""

    conversations: int
    turns: int
    history_tokens: int
    turn_tokens: int

    def dialogues(self, rng: random.Random, text: RandomText) -> list[Dialogue]:
        lengths = [self.history_tokens + self.turn_tokens] + [self.turn_tokens] * (self.turns - 1)
        return [[text(rng, length) for length in lengths] for _ in range(self.conversations)]


@dataclass(frozen=True)
class Driver:
    client: Client
    fields: Json
    """Of every request's body."""
    chat: bool = False

    async def run(
        self,
        dialogues: Iterable[Dialogue],
        concurrency: int,
        on_reply: Callable[[], object] = lambda: None,
    ) -> list[list[Reply]]:
        """Each dialogue's replies, up to its first failure. A refusal ends a run with no reply."""
        remaining, answered = iter(dialogues), False
        results: list[list[Reply]] = []

        async def converse(dialogue: Dialogue) -> list[Reply]:
            nonlocal answered
            replies, messages = [], []
            for said in dialogue:
                messages.append({"role": "user", "content": said})
                body = self.fields | ({"messages": messages} if self.chat else {"prompt": said})
                replies.append(reply := await self.client.stream(body))
                if reply.failure and not answered and _is_lasting(reply.failure):
                    raise explain(self.client.url_for(body), reply.failure)
                on_reply()
                if reply.failure:
                    break
                answered = True
                messages.append({"role": "assistant", "content": "".join(reply.pieces)})
            return replies

        async def work() -> None:
            for dialogue in remaining:
                results.append(await converse(dialogue))

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(concurrency):
                    tasks.create_task(work())
        except* PlaitError as errors:
            raise errors.exceptions[0] from None
        return results

    async def one(self, said: str | list[int]) -> Reply:
        """A request that must succeed."""
        ((reply,),) = await self.run([[said]], 1)
        if reply.failure:
            raise explain(self.client.url, reply.failure)
        return reply


def explain(url: str, failure: Failure) -> PlaitError:
    if isinstance(failure.status, int):
        return PlaitError(f"{url} answered {failure.status}: {failure.message}")
    return PlaitError(f"A request to {url} failed ({failure.status}): {failure.message}")


def _is_lasting(failure: Failure) -> bool:
    status = failure.status
    return isinstance(status, int) and status < 500 and status not in _BUSY_STATUSES
