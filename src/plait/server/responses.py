"""Outputs in OpenAI's shapes, whole or as stream chunks."""

import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from plait.cache import Reuse
from plait.frontend.outputs import CompletionOutput, Logprob, RequestOutput
from plait.frontend.tokenizer import Tokenizer
from plait.server.protocol import GenerationBody

Json = dict[str, Any]

# JSON has no infinity. OpenAI uses this figure for a token that cannot occur.
_LEAST_LOGPROB = -9999.0


def usage(outputs: Iterable[RequestOutput]) -> Json:
    prompt, completion, reuse = 0, 0, Reuse()
    for output in outputs:
        prompt += len(output.prompt_token_ids)
        completion += sum(len(reply.token_ids) for reply in output.outputs)
        reuse += output.reuse
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": reuse.cached, "reuse": asdict(reuse)},
    }


class Responder:
    """Formats one HTTP request's outputs. A whole reply is simply one large diff."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationBody, model: str, tokenizer: Tokenizer) -> None:
        self._body, self._tokenizer = body, tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, outputs: list[RequestOutput]) -> Json:
        choices = [c for pair in enumerate(outputs) for c in self._choices(*pair)]
        return self._head | {"choices": choices, "usage": usage(outputs)}

    def chunks(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        return (self._head | {"choices": [c]} for c in self._choices(prompt_index, output))

    def usage_chunk(self, outputs: Iterable[RequestOutput]) -> Json:
        return self._head | {"choices": [], "usage": usage(outputs)}

    def _choices(self, prompt_index: int, output: RequestOutput) -> Iterator[Json]:
        for reply in output.outputs:
            new = len(reply.token_ids_diff)
            if not new:
                continue
            index, first = (
                prompt_index * len(output.outputs) + reply.index,
                new == len(reply.token_ids),
            )
            choice = {"index": index, **self._content(reply, first), "logprobs": None}
            if reply.logprobs is not None:
                choice["logprobs"] = self._logprobs(index, reply.logprobs[-new:])
            choice["finish_reason"] = reply.finish_reason
            if reply.stop_reason is not None:
                choice["stop_reason"] = reply.stop_reason
            if self._body.return_token_ids:
                choice["token_ids"] = reply.token_ids_diff
                if first:
                    choice["prompt_token_ids"] = output.prompt_token_ids
            yield choice

    def _token(self, token_id: int, found: Logprob) -> Json:
        raw = self._tokenizer.token_bytes(token_id)
        try:
            name = raw.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        return {"token": name, "logprob": max(_LEAST_LOGPROB, found.logprob), "bytes": list(raw)}

    def _content(self, reply: CompletionOutput, first: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, positions: list[dict[int, Logprob]]) -> Json:
        raise NotImplementedError


class CompletionResponder(Responder):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: GenerationBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, model, tokenizer)
        self._offsets: dict[int, int] = {}

    def _content(self, reply: CompletionOutput, first: bool) -> Json:
        return {"text": reply.text_diff}

    def _logprobs(self, index: int, positions: list[dict[int, Logprob]]) -> Json:
        entries = [[self._token(*pair) for pair in found.items()] for found in positions]
        offsets = []
        for chosen, *_ in entries:
            offsets.append(self._offsets.get(index, 0))
            # Counts the bytes that begin a character.
            self._offsets[index] = offsets[-1] + sum(b & 0xC0 != 0x80 for b in chosen["bytes"])
        return {
            "tokens": [own[0]["token"] for own in entries],
            "token_logprobs": [own[0]["logprob"] for own in entries],
            "top_logprobs": [{one["token"]: one["logprob"] for one in own} for own in entries],
            "text_offset": offsets,
        }


class ChatResponder(Responder):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, reply: CompletionOutput, first: bool) -> Json:
        message = ({"role": "assistant"} if first else {}) | {"content": reply.text_diff}
        return {"delta" if self._body.stream else "message": message}

    def _logprobs(self, index: int, positions: list[dict[int, Logprob]]) -> Json:
        content = []
        for found in positions:
            ranked = sorted((one.rank, token_id) for token_id, one in found.items() if one.rank)
            top = [self._token(token_id, found[token_id]) for _, token_id in ranked]
            content.append(self._token(*next(iter(found.items()))) | {"top_logprobs": top})
        return {"content": content}
