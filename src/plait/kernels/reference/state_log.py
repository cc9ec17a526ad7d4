"""The log of the tokens that a stored state lacks."""

import torch
from torch import Tensor

from plait.kernels.interface import StateLog
from plait.kernels.layout import Layout


def open_logs(bases: Tensor, rows: Tensor, starts: Tensor, room: int, layout: Layout) -> Tensor:
    live = layout.targets[: len(starts)] != 0
    counts = 1 if layout.decode_offsets is None else layout.decode_offsets.diff()
    base = bases[rows].where(live, starts)
    is_due = live & (starts - base + counts > room)
    bases[rows[is_due]] = starts[is_due]
    return torch.stack([rows, base, starts - base, is_due.int()], 1)


def catch_up(states: Tensor, log: StateLog, rows: Tensor, bases: Tensor, counts: Tensor) -> Tensor:
    """Advance float32 `states` in place. Returns their log decays: [states, heads, 1 or size]."""
    ring, heads = log.keys.shape[2], states.shape[1]
    steps = ((torch.arange(ring, device=states.device) - bases[:, None]) % ring)[:, None, :, None]
    counts = counts[:, None, None, None]
    entries = *log[:3], log.weights[..., None]
    keys, values, elapsed, weights = (one[rows].float().where(steps < counts, 0) for one in entries)
    total = elapsed.where(steps == counts - 1, 0).sum(2, keepdim=True)
    keys = keys.repeat_interleave(heads // keys.shape[1], 1)
    keys *= weights * (total - elapsed).clamp(max=0).exp()
    states.mul_(total.exp()).flatten(0, 1).baddbmm_(values.flatten(0, 1).mT, keys.flatten(0, 1))
    return total[:, :, 0]


def latest_inputs(
    states: Tensor, log: Tensor, rows: Tensor, bases: Tensor, counts: Tensor
) -> Tensor:
    """`catch_up` for convolutions, but not in place."""
    kept, each = states.shape[1], torch.arange(len(states), device=states.device)[:, None]
    # From the first of the stored inputs.
    places = counts[:, None] + torch.arange(kept, device=states.device)
    logged = log[rows[:, None], (bases[:, None] + places - kept) % log.shape[1]]
    return logged.where((places >= kept)[..., None], states[each, places.clamp(max=kept - 1)])


def write_back(
    slot: Tensor, offsets: Tensor, logs: StateLog, bases: Tensor, row: int, length: int
) -> None:
    layers, _, heads, _, value_size = logs.values.shape
    shape = heads, value_size, logs.keys.shape[-1]
    stored = [slot[at:][: torch.Size(shape).numel()].view(shape) for at in offsets.tolist()]
    states, base = torch.stack(stored).float(), bases[row].expand(layers)
    own = StateLog._make(one[:, row] for one in logs)
    catch_up(states, own, torch.arange(layers, device=slot.device), base, length - base)
    for into, state in zip(stored, states, strict=True):
        into.copy_(state)


def write_back_inputs(
    slot: Tensor, offsets: Tensor, logs: Tensor, bases: Tensor, row: int, length: int, kept: int
) -> None:
    layers, channels = len(logs), logs.shape[-1]
    stored = [slot[at:][: kept * channels].view(kept, channels) for at in offsets.tolist()]
    base, each = bases[row].expand(layers), torch.arange(layers, device=slot.device)
    states = latest_inputs(torch.stack(stored), logs[:, row], each, base, length - base)
    for into, state in zip(stored, states, strict=True):
        into.copy_(state)
