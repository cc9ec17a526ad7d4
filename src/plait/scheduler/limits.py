"""The bounds that a scheduler works within."""

from dataclasses import dataclass
from typing import NamedTuple


class Pruning(NamedTuple):
    """Decoding is exact only up to `kept_tokens`, and a longer prompt's KV is cut down to that.

    The choice is made by its last `window` tokens, so one step must compute them together.
    """

    kept_tokens: int
    window: int


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_batch_tokens: int
    max_seq_len: int
    pruning: Pruning | None = None
    stages: int = 1
    """Of a pipeline. With several, requests take turns, so that each stage has a step to run."""

    @property
    def num_rows(self) -> int:
        """Every running request is sure of one token a step, and a prefill of its window."""
        window = self.pruning.window if self.pruning else 1
        return min(self.max_batch_size, self.max_batch_tokens - window + 1)

    def pruning_of(self, length: int) -> Pruning | None:
        return self.pruning if self.pruning and length > self.pruning.kept_tokens else None

    def extra_tokens(self, length: int, page_size: int) -> int:
        """Whole pages that a prefill holds beyond its own, to receive what pruning keeps."""
        pruning = self.pruning_of(length)
        return -(-pruning.kept_tokens // page_size) * page_size if pruning else 0
