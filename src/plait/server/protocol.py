"""Request bodies."""

from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr

from plait.errors import RequestError
from plait.frontend.params import SamplingParams
from plait.frontend.requests import Prompt

MAX_CHOICES = 2048
_DEFAULT_COMPLETION_TOKENS = 16

TopCount = Annotated[int, Field(ge=0, le=20)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(BaseModel):
    """Unknown fields pass, as clients send many; those that would change the result do not."""

    model_config = ConfigDict(extra="allow")
    # Each field, and the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "response_format": ({"type": "text"},),
        "min_tokens": (0,),
        "prompt_logprobs": (),
        "use_beam_search": (False,),
        "continue_final_message": (False,),
        "chat_template": (),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "structured_outputs": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "truncate_prompt_tokens": (),
        "add_special_tokens": (),
    }

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = None

    def _params(self, **own: Any) -> SamplingParams:
        for name, harmless in self.unsupported.items():
            if (self.model_extra or {}).get(name) not in (None, *harmless):
                raise RequestError(f"{name} is not supported.", name)
        given = {field.name: getattr(self, field.name, None) for field in fields(SamplingParams)}
        return SamplingParams(**{k: v for k, v in given.items() if v is not None} | own)


class CompletionBody(GenerationBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = _DEFAULT_COMPLETION_TOKENS
    logprobs: StrictBool | TopCount | None = None

    def params(self) -> SamplingParams:
        logprobs = (
            {False: None, True: 0}[self.logprobs] if type(self.logprobs) is bool else self.logprobs
        )
        return self._params(max_tokens=self.max_tokens, logprobs=logprobs)

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
            return [prompt]
        if len(prompt) * (self.n or 1) > MAX_CHOICES:
            raise RequestError(f"Prompts times n may come to at most {MAX_CHOICES}.", "prompt")
        return prompt


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None


class ChatBody(GenerationBody):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        logprobs = (self.top_logprobs or 0) if self.logprobs else None
        return self._params(max_tokens=limit, logprobs=logprobs)


class ResizeBody(BaseModel):
    tier: Literal["device", "host", "disk"]
    bytes: StrictInt | StrictStr
