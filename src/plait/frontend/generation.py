"""One prompt and its replies, built up from the engine's progress."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace

from plait.frontend.outputs import CompletionOutput, Logprob, RequestOutput
from plait.frontend.params import SamplingParams
from plait.frontend.text_stream import Detokenizer, StopScanner
from plait.frontend.tokenizer import Tokenizer
from plait.scheduler.plan import Logprobs, Progress
from plait.scheduler.request import Request


class Reply:
    """One of a generation's `n` replies, which is one request to the engine."""

    def __init__(self, generation: "Generation", index: int, request: Request) -> None:
        self.generation, self.request = generation, request
        params = self._params = generation.params
        self.output = CompletionOutput(index)
        if params.logprobs is not None:
            self.output.logprobs, self.output.cumulative_logprob = [], 0.0
        self._detokenizer = Detokenizer(
            generation.tokenizer, generation.prompt_token_ids, params.skip_special_tokens
        )
        self._scanner = StopScanner(params.stop_strings, params.include_stop_str_in_output)

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.output.token_ids)

    def push(self, token_id: int, finish_reason: str | None) -> None:
        output, scanner = self.output, self._scanner
        output.token_ids.append(token_id)
        output.token_ids_diff.append(token_id)
        text = "" if finish_reason == "stop" else self._detokenizer.push(token_id)
        text = scanner.push(text + self._detokenizer.flush() if finish_reason else text)
        if scanner.found is not None:
            finish_reason, output.stop_reason = "stop", scanner.found
        elif finish_reason:
            text += scanner.flush()
            if token_id in (self._params.stop_token_ids or ()):
                output.stop_reason = token_id
        output.text_diff += text
        output.finish_reason = finish_reason

    def push_logprobs(self, token_id: int, logprobs: Logprobs, row: int) -> None:
        output, count = self.output, self._params.logprobs
        if output.logprobs is None or output.cumulative_logprob is None:
            return
        decode, chosen = self.generation.tokenizer.decode, float(logprobs.chosen[row])
        found = {token_id: Logprob(chosen, None, decode([token_id]))}
        top = logprobs.top_ids[row, :count].tolist(), logprobs.top[row, :count].tolist()
        for rank, (other, logprob) in enumerate(zip(*top, strict=True), 1):
            found[other] = Logprob(logprob, rank, decode([other]))
        output.logprobs.append(found)
        output.cumulative_logprob += chosen

    def take(self) -> CompletionOutput:
        """A copy of the reply so far. The next one's diffs start here."""
        output = self.output
        output.text += output.text_diff
        logprobs = None if output.logprobs is None else output.logprobs.copy()
        taken = replace(output, token_ids=output.token_ids.copy(), logprobs=logprobs)
        output.text_diff, output.token_ids_diff = "", []
        return taken


class Generation:
    def __init__(
        self,
        prompt: str | None,
        prompt_token_ids: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer,
        requests: list[Request],
    ) -> None:
        self.id = uuid.uuid4().hex
        self.prompt, self.prompt_token_ids = prompt, prompt_token_ids
        self.params, self.tokenizer = params, tokenizer
        self.replies = [Reply(self, index, request) for index, request in enumerate(requests)]

    @property
    def finished(self) -> bool:
        return all(reply.output.finish_reason for reply in self.replies)

    def take(self) -> RequestOutput:
        outputs = [reply.take() for reply in self.replies]
        return RequestOutput(self.id, self.prompt, self.prompt_token_ids, outputs, self.finished)


class OpenReplies:
    """The unfinished replies, by request id."""

    def __init__(self) -> None:
        self.by_id: dict[int, Reply] = {}

    def add(self, generations: Iterable[Generation]) -> list[Request]:
        replies = [reply for generation in generations for reply in generation.replies]
        self.by_id |= {reply.request.id: reply for reply in replies}
        return [reply.request for reply in replies]

    def remove(self, generations: Iterable[Generation]) -> list[int]:
        """Returns the requests that the engine should abort."""
        ids = (reply.request.id for generation in generations for reply in generation.replies)
        return [request_id for request_id in ids if self.by_id.pop(request_id, None)]

    def advance(self, progress: Progress) -> Iterator[tuple[Reply, bool]]:
        """Yields each reply that grew, and whether the engine must be told that it has ended."""
        pairs = zip(progress.request_ids.tolist(), progress.tokens.tolist(), strict=True)
        for row, (request_id, token_id) in enumerate(pairs):
            reply = self.by_id.get(request_id)
            if reply is None:
                continue
            if request_id in progress.reuse:
                reply.output.reuse = progress.reuse[request_id]
            if progress.logprobs is not None:
                reply.push_logprobs(token_id, progress.logprobs, row)
            reply.push(token_id, progress.finished.get(request_id))
            ended = reply.output.finish_reason is not None
            if ended:
                self.by_id.pop(request_id, None)
            yield reply, ended and request_id not in progress.finished
