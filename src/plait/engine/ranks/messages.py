"""What passes between the scheduler's process and a rank, as MessagePack."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

import msgspec

from plait.cache.domains import Domains
from plait.cache.ops import (
    Copy,
    Discard,
    Op,
    Partition,
    Record,
    Resize,
    Transfer,
    Transferred,
    WriteBack,
)
from plait.cache.spec import Ints
from plait.config.options import Options
from plait.engine.messages import Failure
from plait.scheduler.plan import Masks, Plan, StepResult


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class _Op(msgspec.Struct, omit_defaults=True):
    """Exactly one field is set. msgspec cannot tell the members of a union of dataclasses apart."""

    copy: Copy | None = None
    partition: Partition | None = None
    transfer: Transfer | None = None
    discard: Discard | None = None
    resize: Resize | None = None
    writeback: WriteBack | None = None


if TYPE_CHECKING:
    _Plan = Any
else:
    _Plan = msgspec.defstruct(
        "_Plan",
        [(one.name, one.type) for one in fields(Plan) if one.name != "ops"],
        array_like=True,
    )


class Start(_Message):
    rank: int
    model: str
    options: Options
    store: str | None
    """The path of the ranks' `FileStore`, or None under torchrun, which has its own store."""


class Load(_Message):
    domains: Domains
    identity: dict[str, str]


class Apply(_Message):
    packed: list[_Op]

    @classmethod
    def of(cls, ops: list[Op]) -> "Apply":
        return cls([_Op(**dict[str, Any]({type(op).__name__.lower(): op})) for op in ops])

    @property
    def ops(self) -> list[Op]:
        return [next(filter(None, msgspec.structs.astuple(one))) for one in self.packed]


class Step(_Message):
    first: Apply
    rest: _Plan
    guided: bool
    """If set, the last stage waits for `StepMasks`."""

    @classmethod
    def of(cls, plan: Plan, guided: bool) -> "Step":
        rest = _Plan(*(getattr(plan, name) for name in _Plan.__struct_fields__))
        return cls(Apply.of(plan.ops), rest, guided)

    @property
    def plan(self) -> Plan:
        return Plan(self.first.ops, **msgspec.structs.asdict(self.rest))


class StepMasks(_Message):
    masks: Masks


class Ask(_Message):
    """Calls a method of the rank's executor, which replies with an `Answer`."""

    method: str
    arguments: list[str | int]


class DeviceReport(_Message):
    """The answer to `Start`."""

    total_bytes: int
    granularity_bytes: int


class Loaded(_Message):
    """The answer to `Load`."""

    records: list[Record]
    peer_address: tuple[str, int]


class Answer(_Message):
    value: int | bool | None


class Drafted(_Message):
    drafts: Ints


class Stepped(_Message):
    result: StepResult


class TransferReports(_Message):
    reports: list[Transferred]


ToRank = Start | Load | Apply | Step | StepMasks | Ask
FromRank = DeviceReport | Loaded | Answer | Drafted | Stepped | TransferReports | Failure
