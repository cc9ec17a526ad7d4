"""The routes."""

import asyncio
import time

from fastapi import FastAPI, HTTPException
from starlette.responses import Response

from plait import __version__
from plait.frontend.async_llm import AsyncLLM
from plait.frontend.generation import Generation
from plait.server.auth import RequireKey
from plait.server.delivery import Delivery
from plait.server.errors import install_error_handlers
from plait.server.protocol import ChatBody, CompletionBody, ResizeBody
from plait.server.responses import ChatResponder, CompletionResponder, Json
from plait.server.status import status_router


def make_app(llm: AsyncLLM, model_name: str) -> FastAPI:
    # The interactive docs pages would load scripts from other hosts.
    app = FastAPI(title="plait", version=__version__, docs_url=None, redoc_url=None)
    install_error_handlers(app)
    if llm.options.api_key:
        app.add_middleware(RequireKey, key=llm.options.api_key)
    app.include_router(status_router(llm, model_name))
    maker, started = llm.maker, int(time.time())

    def check_model(name: str | None) -> None:
        if name and name != model_name:
            raise HTTPException(404, f"There is no model {name!r}; this server has {model_name!r}.")
        llm.check_health()

    def model_card() -> Json:
        card = {"id": model_name, "object": "model", "created": started, "owned_by": "plait"}
        return card | {"max_model_len": maker.info.capacity.max_cached_len}

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        def prepare() -> list[Generation]:
            params = body.params()
            return [maker.make(prompt, params, body.cache_salt) for prompt in body.prompts()]

        check_model(body.model)
        responder = CompletionResponder(body, model_name, maker.tokenizer)
        return Delivery(llm, await asyncio.to_thread(prepare), body, responder)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        def prepare() -> list[Generation]:
            params = body.params()
            prompt = maker.chat_prompt(
                [message.model_dump(exclude_none=True) for message in body.messages],
                chat_template_kwargs=body.chat_template_kwargs,
                add_generation_prompt=body.add_generation_prompt,
            )
            return [maker.make(prompt, params, body.cache_salt)]

        check_model(body.model)
        responder = ChatResponder(body, model_name, maker.tokenizer)
        return Delivery(llm, await asyncio.to_thread(prepare), body, responder)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [model_card()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        check_model(name)
        return model_card()

    @app.get("/health")
    async def health() -> Json:
        llm.check_health()
        return {"status": "ok"}

    @app.get("/v1/cache")
    async def cache() -> Json:
        return await llm.cache_stats()

    @app.post("/v1/cache/clear")
    async def clear_cache() -> Json:
        return await llm.clear_cache()

    @app.post("/v1/cache/resize")
    async def resize_cache(body: ResizeBody) -> Json:
        return await llm.resize_cache(body.tier, body.bytes)

    return app
