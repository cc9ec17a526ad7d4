"""The logs that let decodes write their recurrent states back only now and then."""

import numpy as np
import torch
from torch import Tensor

from plait.cache.ops import WriteBack
from plait.cache.spec import CacheSpec, Kind
from plait.kernels.interface import LOG_ROOM, Kernels, StateLog
from plait.kernels.layout import Layout
from plait.layers.base import LoggedLayer
from plait.models.decoder import Decoder
from plait.runtime.arena import Arena
from plait.runtime.staging import upload
from plait.scheduler.plan import Admission


def _layers(decoder: Decoder) -> list[LoggedLayer]:
    return [module for module in decoder.modules() if isinstance(module, LoggedLayer)]


def _empty(
    decoder: Decoder, rows: int, width: int, device_bytes: int, device: torch.device | str
) -> StateLog | None:
    if not (layers := _layers(decoder)):
        return None
    ((groups, heads, key_size, value_size),) = {layer.log_sizes for layer in layers}
    # A row is first used when all lower ones are taken, and each holds a state.
    state_bytes = CacheSpec(decoder.cache_arrays()).slot_bytes(Kind.STATE)
    rows = max(1, min(rows, (device_bytes - decoder.weight_bytes) // state_bytes))
    tokens, dtype = StateLog.tokens_for(width), decoder.embedding.dtype
    return StateLog(
        torch.empty(len(layers), rows, groups, tokens, key_size, dtype=dtype, device=device),
        torch.empty(len(layers), rows, heads, tokens, value_size, dtype=dtype, device=device),
        torch.empty(len(layers), rows, heads, 2, tokens, dtype=torch.float32, device=device),
    )


def log_bytes(decoder: Decoder, rows: int, width: int, device_bytes: int) -> int:
    return sum(one.nbytes for one in _empty(decoder, rows, width, device_bytes, "meta") or ())


def state_passes(decoder: Decoder) -> float:
    """How often a plain decode reads or writes each byte of its state, on average."""
    deferred = sum(layer.cache_arrays()[0].num_bytes for layer in _layers(decoder))
    share = deferred and deferred / CacheSpec(decoder.cache_arrays()).state_bytes
    return 2 - share * (1 - 1 / LOG_ROOM)


class StateLogs:
    """Make it once the decoder's cache is bound. `width` is the most tokens in any decode."""

    def __init__(self, decoder: Decoder, arena: Arena, num_rows: int, width: int) -> None:
        layers, device = _layers(decoder), arena.device
        # Padding has one more row.
        self.bases = torch.zeros(num_rows + 1, dtype=torch.int32, device=device)
        """For each row, the tokens that its stored state has."""
        self.logs = logs = _empty(decoder, num_rows, width, arena.max_budget_bytes, device)
        if logs is None:
            return
        pools = [layer.cache["recurrent"] for layer in layers]
        self._slots = arena.slots[Kind.STATE].view(pools[0].dtype)
        first = self._slots.storage_offset()
        self._offsets = torch.tensor([one.storage_offset() - first for one in pools], device=device)
        for index, layer in enumerate(layers):
            layer.log = StateLog._make(one[index] for one in logs)

    def admit(self, admissions: list[Admission]) -> None:
        """A prefill leaves the state with all of an admission's tokens."""
        if self.logs:
            both = np.array([(one.row, len(one.tokens)) for one in admissions]).T
            rows, lengths = upload({"both": both}, self.bases.device)["both"]
            self.bases.index_copy_(0, rows.long(), lengths)

    def open(self, kernels: Kernels, rows: Tensor, starts: Tensor, layout: Layout) -> None:
        if self.logs and len(starts):
            layout.log_spans = kernels.open_logs(self.bases, rows, starts, self.logs.room, layout)

    def write_back(self, kernels: Kernels, op: WriteBack) -> None:
        if self.logs:
            slot = self._slots[op.slot]
            kernels.write_back(slot, self._offsets, self.logs, self.bases, op.row, op.length)
