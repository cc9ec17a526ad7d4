"""The logs that let decodes write their recurrent states back only now and then."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait.cache.ops import WriteBack
from plait.cache.spec import CacheArray, CacheSpec, Kind
from plait.kernels.interface import LOG_ROOM, Kernels, StateLog
from plait.kernels.layout import Layout
from plait.layers.base import Layer, LoggedLayer
from plait.layers.conv import CausalConv
from plait.models.decoder import Decoder
from plait.runtime.arena import Arena
from plait.runtime.staging import upload
from plait.scheduler.plan import Admission


def _layers(decoder: Decoder) -> list[LoggedLayer]:
    return [module for module in decoder.modules() if isinstance(module, LoggedLayer)]


def _convolutions(decoder: Decoder, width: int) -> list[list[tuple[Layer, CausalConv]]]:
    """Those that need a log, in groups of one size, each with the layer that has its state."""
    groups: dict[CacheArray, list[tuple[Layer, CausalConv]]] = {}
    # Their states are small, so without drafts a log would only take memory.
    for layer in decoder.modules() if width > 1 else ():
        for conv in layer.children():
            if isinstance(layer, Layer) and isinstance(conv, CausalConv):
                groups.setdefault(conv.cache_array, []).append((layer, conv))
    return list(groups.values())


def _empty(
    decoder: Decoder, rows: int, width: int, device_bytes: int, device: torch.device | str
) -> tuple[StateLog | None, list[Tensor]]:
    """The logs of all `_layers`, and of each group of `_convolutions`."""
    # A row is first used when all lower ones are taken, and each holds a state.
    state_bytes = CacheSpec(decoder.cache_arrays()).slot_bytes(Kind.STATE)
    rows = max(1, min(rows, (device_bytes - decoder.weight_bytes) // max(1, state_bytes)))
    inputs = []
    for group in _convolutions(decoder, width):
        array = group[0][1].cache_array
        shape = len(group), rows, array.shape[0] + width, array.shape[1]
        inputs.append(torch.empty(shape, dtype=getattr(torch, array.dtype), device=device))
    if not (layers := _layers(decoder)):
        return None, inputs
    ((groups, heads, key_size, value_size, decays),) = {layer.log_sizes for layer in layers}
    tokens, dtype = StateLog.tokens_for(width), decoder.embedding.dtype
    empty = partial(torch.empty, len(layers), rows, device=device)
    logs = StateLog(
        empty(groups, tokens, key_size, dtype=dtype),
        empty(heads, tokens, value_size, dtype=dtype),
        empty(heads, tokens, decays, dtype=torch.float32),
        empty(heads, tokens, dtype=torch.float32),
    )
    return logs, inputs


def log_bytes(decoder: Decoder, rows: int, width: int, device_bytes: int) -> int:
    logs, inputs = _empty(decoder, rows, width, device_bytes, "meta")
    return sum(one.nbytes for one in (*(logs or ()), *inputs))


def state_passes(decoder: Decoder) -> float:
    """How often a plain decode reads or writes each byte of its state, on average."""
    deferred = sum(layer.cache_arrays()[0].num_bytes for layer in _layers(decoder))
    share = deferred and deferred / CacheSpec(decoder.cache_arrays()).state_bytes
    return 2 - share * (1 - 1 / LOG_ROOM)


class _Places(NamedTuple):
    """Where some layers' states of one dtype lie in a slot."""

    slots: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, pools: list[Tensor], arena: Arena) -> "_Places":
        slots = arena.slots[Kind.STATE].view(pools[0].dtype)
        offsets = [pool.storage_offset() - slots.storage_offset() for pool in pools]
        return cls(slots, torch.tensor(offsets, device=arena.device))


class StateLogs:
    """Make it once the decoder's cache is bound. `width` is the most tokens in any decode."""

    def __init__(self, decoder: Decoder, arena: Arena, num_rows: int, width: int) -> None:
        # Padding has one more row.
        self.bases = torch.zeros(num_rows + 1, dtype=torch.int32, device=arena.device)
        """For each row, the tokens that its stored state has."""
        logs, inputs = _empty(decoder, num_rows, width, arena.max_budget_bytes, arena.device)
        self.arrays, self._width = [*(logs or ()), *inputs], width
        self._recurrent: tuple[_Places, StateLog] | None = None
        self._inputs: list[tuple[_Places, Tensor]] = []
        if logs:
            layers = _layers(decoder)
            self._recurrent = _Places.of([one.cache["recurrent"] for one in layers], arena), logs
            for index, layer in enumerate(layers):
                layer.log = StateLog._make(one[index] for one in logs)
        for group, own in zip(_convolutions(decoder, width), inputs, strict=True):
            pools = [layer.cache[conv.cache_array.name] for layer, conv in group]
            self._inputs.append((_Places.of(pools, arena), own))
            for (_, conv), log in zip(group, own, strict=True):
                conv.log = log

    def admit(self, admissions: list[Admission]) -> None:
        """A prefill leaves the state with all of an admission's tokens."""
        if self.arrays:
            both = np.array([(one.row, len(one.tokens)) for one in admissions]).T
            rows, lengths = upload({"both": both}, self.bases.device)["both"]
            self.bases.index_copy_(0, rows.long(), lengths)

    def open(self, kernels: Kernels, rows: Tensor, starts: Tensor, layout: Layout) -> None:
        if self.arrays and len(starts):
            room = StateLog.room_for(self._width)
            layout.log_spans = kernels.open_logs(self.bases, rows, starts, room, layout)

    def write_back(self, kernels: Kernels, op: WriteBack) -> None:
        span = self.bases, op.row, op.length
        if self._recurrent:
            (slots, offsets), logs = self._recurrent
            kernels.write_back(slots[op.slot], offsets, logs, *span)
        for (slots, offsets), inputs in self._inputs:
            kept = inputs.shape[2] - self._width
            kernels.write_back_inputs(slots[op.slot], offsets, inputs, *span, kept)
