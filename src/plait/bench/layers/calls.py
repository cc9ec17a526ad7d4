"""Takes one step apart into calls that can each be run again."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from torch import Tensor
from torch.overrides import TorchFunctionMode

from plait.bench.layers.costs import Cost, cost_of, tensors_in
from plait.bench.layers.runner import Forward
from plait.kernels.interface import Kernels
from plait.models.decoder import Decoder

INPUT = "input"
"""The module name for calls that come before the first block."""

_HOLDER = re.compile(r"(\._registered\.\d+|\.matrix)?\.values$")
_NO_WORK = ("empty", "empty_like", "new_empty")
_ASSIGNMENTS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


@dataclass(frozen=True)
class Call:
    module: str
    operation: str
    weight: str
    """The name of its largest weight matrix within the module, if it has any."""
    is_kernel: bool
    """False for a torch operation that a layer calls directly."""
    cost: Cost | None
    run: Callable[[], object]


def record(forward: Forward, kernels: Kernels, decoder: Decoder) -> list[Call]:
    recorder = _Recorder(kernels, decoder)
    with ExitStack() as hooks:
        for block in decoder.blocks:
            for module in (block.norm, block.layer):
                hook = module.register_forward_pre_hook(partial(recorder.enter, block.name))
                hooks.callback(hook.remove)
        with recorder:
            forward(cast(Kernels, _Spy(recorder)))
    return recorder.calls


class _Recorder(TorchFunctionMode):
    """Sees kernels through a `_Spy`, and everything between them as a mode of torch."""

    def __init__(self, kernels: Kernels, decoder: Decoder) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._kernels, self._module, self._in_kernel = kernels, INPUT, False
        self._weights = {
            _storage(weight): _HOLDER.sub("", name.removeprefix("layer."))
            for block in decoder.blocks
            for name, weight in block.named_parameters()
            if weight.ndim > 1 and weight.numel()
        }

    def enter(self, module: str, *_: object) -> None:
        self._module = module

    def kernel(self, name: str) -> Callable[..., Any]:
        kernel, module = getattr(self._kernels, name), self._module

        def call(*args: Any, **kwargs: Any) -> Any:
            self._in_kernel = True
            result = kernel(*args, **kwargs)
            given = [*args, *kwargs.values()]
            cost = cost_of(name, result, args, kwargs)
            run = partial(kernel, *args, **kwargs)
            self.calls.append(Call(module, name, self._weight(given), True, cost, run))
            self._in_kernel = False
            return result

        return call

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._in_kernel or name in _NO_WORK:
            return func(*args, **kwargs)
        in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        # An in-place call is rerun on a copy, or it would spoil the input of later calls.
        kept = (args[0].clone(), *args[1:]) if in_place else args
        result, given = func(*args, **kwargs), [*args, *kwargs.values()]
        is_new = set(map(_storage, tensors_in([result]))) - set(map(_storage, tensors_in(given)))
        if in_place or is_new or kwargs.get("out") is not None:
            # A projection counts as a kernel whether or not it goes through `Kernels`.
            is_kernel = name == "linear"
            cost = cost_of("torch.linear", result, args, kwargs) if is_kernel else None
            operation, run = name.strip("_"), partial(func, *kept, **kwargs)
            self.calls.append(
                Call(self._module, operation, self._weight(given), is_kernel, cost, run)
            )
        return result

    def _weight(self, given: Iterable[object]) -> str:
        weights = [one for one in tensors_in(given) if _storage(one) in self._weights]
        return self._weights[_storage(max(weights, key=Tensor.numel))] if weights else ""


class _Spy:
    """Stands in for `Kernels`, and records every call."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self._recorder.kernel(name)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
