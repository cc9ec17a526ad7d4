"""One sequence to generate, as the engine sees it: token ids and numbers, no text."""

from dataclasses import dataclass, field

from plait.cache.boundaries import ANYWHERE, Boundaries
from plait.cache.ops import Peer
from plait.cache.spec import Ints
from plait.scheduler.images import Image, keys_of

MAX_STOP_IDS = 64
MAX_LOGIT_BIASES = 1024


@dataclass(frozen=True)
class Sampling:
    """How to pick tokens, with every default already filled in."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None
    """How many alternatives to report beside each token's log-probability."""
    stop_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    opening: str
    """The reply has reasoning only if it begins with this. It is empty if the prompt has it."""
    closing: str
    closing_ids: tuple[int, ...]
    """What the model is made to write once the tokens are spent."""


@dataclass(frozen=True)
class Request:
    id: int
    """Not negative, and never used twice with one engine."""
    prompt: Ints
    max_tokens: int | None
    """None means as many as fit."""
    sampling: Sampling = field(default_factory=Sampling)
    salt: str = ""
    hints: tuple[int, ...] = ()
    """Boundaries in the prompt at which later prompts may diverge."""
    grammar: str | None = None
    """What the reply must match, in llguidance's form."""
    prompt_logprobs: int | None = None
    """Score the prompt too, with this many alternatives. That takes computing all of it."""
    group: int | None = None
    """The same for all replies to one prompt, which then run where its KV is."""
    conversation: str | None = None
    """The client's name for the conversation, whose turns are best kept together."""
    peer: Peer | None = None
    """A prefill worker that should compute its prompt."""
    export: int = 0
    """A decode worker's ticket: compute all but the last token for it, and sample nothing."""
    priority: int = 0
    """Lower is sooner, among the requests of one tenant."""
    tenant: str = ""
    call: int | None = None
    """The same for all requests that one call of a client has made."""
    min_tokens: int = 0
    thinking_budget: ThinkingBudget | None = None
    images: tuple[Image, ...] = ()
    """In order. The engine asks for the patches of those that it has to compute."""
    boundaries: Boundaries = ANYWHERE

    @property
    def keys(self) -> Ints:
        """What the cache knows the prompt by."""
        return keys_of(self.prompt, self.images)
