"""Answers how much of a request's prompt could be resumed, without running it."""

import hashlib
from typing import Annotated

from pydantic import Discriminator, Tag
from starlette.responses import JSONResponse, Response

from plait.frontend.async_llm import AsyncLLM
from plait.frontend.requests import checked_salt
from plait.http.headers import PREFIX_DIGEST
from plait.server.apis.body import Body
from plait.server.apis.chat import ChatBody
from plait.server.apis.completions import CompletionBody
from plait.server.intake import Intake, PoolName


def _kind_of_body(body: object) -> str:
    return "chat-body" if isinstance(body, dict) and "messages" in body else "completion-body"


MatchBody = Annotated[
    Annotated[ChatBody, Tag("chat-body")] | Annotated[CompletionBody, Tag("completion-body")],
    Discriminator(_kind_of_body),
]


async def match_response(
    llm: AsyncLLM, intake: Intake, body: Body, pool: PoolName, tenant: str
) -> Response:
    salt = tenant + checked_salt(body.cache_salt)
    maker = llm.maker
    prompts = await intake.prepare(
        lambda: [maker.lookup(one, salt) for one in body.prompts(maker)], 1, pool
    )
    cached = [0] * len(prompts) if body.scores_prompt else await llm.match_cache(prompts, salt)
    digest = hashlib.blake2b(salt.encode(), digest_size=16)
    for (tokens, _), count in zip(prompts, cached, strict=True):
        digest.update(tokens[:count].tobytes())
    return JSONResponse(
        {"prompt_tokens": sum(len(keys) for keys, _ in prompts), "cached_tokens": sum(cached)},
        headers={PREFIX_DIGEST: digest.hexdigest()},
    )
