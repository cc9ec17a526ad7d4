"""One rank's collectives. There is no global process group, so two engines can share a process."""

from collections import deque
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plait.config.parallel import Parallel, Place
from plait.layers.shards import Communicator, SingleRank

# A dead rank is noticed by its connection to the scheduler, so this only ends a hang.
_TIMEOUT = timedelta(minutes=30)


class TorchCommunicator:
    def __init__(self, group: Any, on_host: bool) -> None:
        """With `on_host`, a GPU's tensors pass through host memory."""
        self._group, self._on_host = group, on_host
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._sends: deque[tuple[Any, Tensor]] = deque()

    def all_reduce(self, x: Tensor) -> Tensor:
        own = self._staged(x)
        self._group.allreduce([own]).wait()
        return own.to(x.device)

    def all_gather(self, x: Tensor) -> Tensor:
        own = self._staged(x)
        every = own.new_empty(self.size, *own.shape)
        self._group.allgather([list(every)], [own]).wait()
        return every.to(x.device).transpose(0, 1).flatten(1)

    def broadcast(self, x: Tensor, root: int) -> None:
        own, how = self._staged(x), dist.BroadcastOptions()
        how.rootRank = root
        self._group.broadcast([own], how).wait()
        x.copy_(own)

    def send_to_next(self, x: Tensor) -> None:
        """Does not wait. `x` may be overwritten at once."""
        own = x.to("cpu" if self._on_host else x.device, copy=True)
        self._sends.append((self._group.send([own], self.rank + 1, 0), own))
        # At most this many plans are in flight, so the oldest send has already arrived.
        if len(self._sends) > self.size + 1:
            self._sends.popleft()[0].wait()

    def receive_from_previous(self, into: Tensor) -> None:
        own = torch.empty_like(into, device="cpu") if self._on_host else into
        self._group.recv([own], self.rank - 1, 0).wait()
        into.copy_(own)

    def _staged(self, x: Tensor) -> Tensor:
        return (x.cpu() if self._on_host else x).contiguous()


@dataclass(frozen=True)
class Communicators:
    tp: Communicator = field(default_factory=SingleRank)
    dp: Communicator | None = None
    """This rank's counterparts in every data-parallel group, if the groups share experts."""
    pp: TorchCommunicator | None = None
    on_machine: int = 1
    """The number of ranks on this machine, this one included."""
    on_device: int = 1


def make_communicators(
    store: Any, parallel: Parallel, place: Place, backend: str, address: str, shares_experts: bool
) -> Communicators:
    """Waits for the other ranks. gloo listens only on `address`."""

    def along(axis: str, size: int) -> TorchCommunicator | None:
        if size == 1:
            return None
        own = dist.PrefixStore(f"{axis} {place._replace(**{axis: 0})}", store)
        rank = getattr(place, axis)
        # NCCL connects through the store at its first collective, after the slowest rank loads.
        own.set_timeout(_TIMEOUT)
        if backend == "nccl":
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = _TIMEOUT
            return TorchCommunicator(dist.ProcessGroupNCCL(own, rank, size, nccl), False)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=address)], _TIMEOUT
        return TorchCommunicator(gloo(own, rank, size, options), True)

    tp = along("part", parallel.tp) or SingleRank()
    dp = along("group", parallel.dp) if shares_experts else None
    return Communicators(tp, dp, along("stage", parallel.pp))
