"""Sends a generation to its client, and aborts it the moment the client goes."""

import asyncio
import contextlib
from collections.abc import Sequence

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from plait.errors import PlaitError
from plait.frontend.async_llm import AsyncLLM
from plait.frontend.generation import Generation
from plait.server.errors import error_body, error_response, status_of
from plait.server.protocol import GenerationBody
from plait.server.responses import Json, Responder

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


class Delivery(Response):
    """The generation starts only when this response is sent, so no exit path can leak it."""

    def __init__(
        self,
        llm: AsyncLLM,
        generations: Sequence[Generation],
        body: GenerationBody,
        responder: Responder,
    ) -> None:
        super().__init__()
        self._outputs = llm.run(generations, streamed=bool(body.stream))
        self._body, self._responder = body, responder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def deliver() -> None:
            async with contextlib.aclosing(self._outputs):
                if self._body.stream:
                    await self._stream(send)
                else:
                    await (await self._whole())(scope, receive, send)
            watcher.cancel()

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            delivery.cancel()

        async with asyncio.TaskGroup() as tasks:
            delivery, watcher = tasks.create_task(deliver()), tasks.create_task(watch())

    async def _whole(self) -> Response:
        try:
            outputs = {index: output async for index, output in self._outputs}
        except PlaitError as error:
            return error_response(status_of(error), str(error), getattr(error, "param", None))
        whole = self._responder.whole([outputs[index] for index in sorted(outputs)])
        return Response(msgspec.json.encode(whole), media_type="application/json")

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        latest, ending = {}, b""
        try:
            async for index, output in self._outputs:
                latest[index] = output
                events = b"".join(map(_event, self._responder.chunks(index, output)))
                await send({"type": "http.response.body", "body": events, "more_body": True})
            if self._body.stream_options and self._body.stream_options.include_usage:
                ending = _event(self._responder.usage_chunk(latest.values()))
        except PlaitError as error:
            ending = _event(error_body(status_of(error), str(error)))
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})
