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
    """Advance float32 `states` in place. Returns their log decays, as [states, heads]."""
    ring, heads = log.keys.shape[2], states.shape[1]
    steps = (torch.arange(ring, device=states.device) - bases[:, None]) % ring
    live = (steps < counts[:, None])[:, None]
    keys, values = (one[rows].float().where(live[..., None], 0) for one in log[:2])
    elapsed, weights = log.gates[rows].where(live[:, :, None], 0).unbind(2)
    total = elapsed.where((steps == counts[:, None] - 1)[:, None], 0).sum(2, keepdim=True)
    values *= (weights * (total - elapsed).clamp(max=0).exp())[..., None]
    keys = keys.repeat_interleave(heads // keys.shape[1], 1)
    states.mul_(total.exp()[..., None]).flatten(0, 1).baddbmm_(
        values.flatten(0, 1).mT, keys.flatten(0, 1)
    )
    return total[..., 0]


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
