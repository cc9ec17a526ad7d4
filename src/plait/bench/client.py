"""A light streaming client for any OpenAI-compatible server. It notes when each chunk came."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from plait.errors import ConfigError, PlaitError

T = TypeVar("T")
Json = dict[str, Any]

_CONNECT_SECONDS = 10
_MAX_QUOTED_CHARACTERS = 300


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass(frozen=True)
class Failure:
    status: int | str
    """The HTTP status, or in a few words what happened in place of a reply."""
    message: str


@dataclass
class Reply:
    """Times are by `time.perf_counter`."""

    sent_at: float
    ended_at: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """Of each chunk from the first token on; of every chunk, if none had anything to show."""
    pieces: list[str] = field(default_factory=list)
    usage: Usage | None = None
    failure: Failure | None = None
    _started: bool = False
    _finished: bool = False

    async def read(self, stream: aiohttp.StreamReader) -> None:
        partial = b""
        async for data in stream.iter_any():
            now = time.perf_counter()
            *lines, partial = (partial + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._take(line[5:].strip(), now)
        if not self._finished and not self.failure:
            self.failure = Failure("cut short", "The response ended before the reply did.")

    def _take(self, event: bytes, now: float) -> None:
        if not event or event == b"[DONE]":
            self._finished |= bool(event)
            return
        chunk = _decode_chunk(event)
        if chunk.error:
            self.failure = Failure("in stream", error_message(event))
        self.usage = chunk.usage or self.usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        delta = choice.delta
        if text := delta.content if delta else choice.text:
            self.pieces.append(text)
        if not self._started and (
            text or (delta and (delta.reasoning_content or delta.reasoning or delta.tool_calls))
        ):
            # Many servers send the role at once, long before they have a token.
            self.arrivals.clear()
            self._started = True
        self.arrivals.append(now)
        self._finished |= bool(choice.finish_reason)


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    url: str
    """Ends with /v1."""

    async def first_model(self) -> str:
        url = f"{self.url}/models"
        try:
            async with self.session.get(url, allow_redirects=False) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise PlaitError(f"Cannot reach {url}: {_describe(error)}") from error
        if response.status != 200:
            raise PlaitError(f"{url} answered {response.status}: {error_message(content)}")
        try:
            return str(msgspec.json.decode(content)["data"][0]["id"])
        except (msgspec.DecodeError, LookupError, TypeError):
            raise PlaitError(f"{url} lists no model: give --model.") from None

    def url_for(self, body: Json) -> str:
        return f"{self.url}/chat/completions" if "messages" in body else f"{self.url}/completions"

    async def stream(self, body: Json) -> Reply:
        """Whatever goes wrong is in the reply's `failure`."""
        data = msgspec.json.encode(
            {"stream_options": {"include_usage": True}, **body, "stream": True}
        )
        reply, url = Reply(time.perf_counter()), self.url_for(body)
        try:
            async with self.session.post(url, data=data, allow_redirects=False) as response:
                if response.status == 200:
                    await reply.read(response.content)
                else:
                    reply.failure = Failure(response.status, error_message(await response.read()))
        except TimeoutError as error:
            reply.failure = Failure("timeout", _describe(error))
        except aiohttp.ClientError as error:
            reply.failure = Failure("connection", _describe(error))
        except msgspec.DecodeError as error:
            reply.failure = Failure("malformed", f"A chunk is not in OpenAI's shape: {error}.")
        reply.ended_at = time.perf_counter()
        return reply


@contextlib.asynccontextmanager
async def connect(
    url: str, api_key: str | None = None, silence_seconds: float = 600
) -> AsyncIterator[Client]:
    base = _base_url(url)
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    async with aiohttp.ClientSession(
        # The default limit of 100 connections would pass for the server's own queue.
        connector=aiohttp.TCPConnector(limit=0),
        headers=headers,
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=silence_seconds),
    ) as session:
        yield Client(session, base)


def run(work: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(work)
    import uvloop

    return uvloop.run(work)


def error_message(content: bytes) -> str:
    """One line, from OpenAI's error shape or from anything else."""
    try:
        text = str(msgspec.json.decode(content)["error"]["message"])
    except (ValueError, msgspec.DecodeError, LookupError, TypeError):
        text = content.decode(errors="replace")
    return " ".join(text.split())[:_MAX_QUOTED_CHARACTERS]


def _describe(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{url!r} is not a URL of the form http://HOST:PORT.")
    return url.rstrip("/").removesuffix("/v1") + "/v1"
