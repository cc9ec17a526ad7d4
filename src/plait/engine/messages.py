"""What passes between a front and an engine in another process, as MessagePack."""

from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Annotated, Any

import msgspec
import numpy as np

from plait.config.options import Options
from plait.errors import EngineDeadError, PlaitError
from plait.scheduler.capacity import Capacity
from plait.scheduler.images import Patches
from plait.scheduler.plan import Progress
from plait.scheduler.request import Request

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]


@dataclass(frozen=True)
class Card:
    """Where a prefill worker listens for decode workers."""

    version: int
    port: Port
    ranks: list[tuple[str, Port]]
    """An empty host is the worker's own."""


@dataclass(frozen=True)
class EngineInfo:
    vocab_size: int
    max_batch_size: int
    capacity: Capacity
    summary: list[str]
    """Each resolved choice with its reason."""
    on_cpu: bool = True
    identity: dict[str, str] = field(default_factory=dict)
    """What a peer must have in common with it."""
    card: Card | None = None
    why_no_images: str = "It has no vision tower."
    """Empty if the model takes images."""
    patch_bytes_per_token: int = 0


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    model: str
    options: Options


class SupplyTokenizer(_Message):
    """Follows `Start`. The front reads the tokenizer while the engine is still importing."""

    serialized: str
    end_ids: list[int]


class Add(_Message):
    requests: list[Request]


class SupplyImage(_Message):
    """The answer to one of a `Progress`'s `wanted_images`."""

    request_id: int
    index: int
    patches: Patches


class Abort(_Message):
    request_ids: list[int]


class CutShort(_Message):
    request_id: int
    length: int


class Call(_Message):
    """Run a method of the engine between two steps."""

    call_id: int
    method: str
    arguments: list[Any]


class Stop(_Message):
    drain_seconds: float = 0.0


class Failure(_Message):
    """One of plait's errors, by the name of its class."""

    kind: str
    message: str
    param: str | None = None


def failure_of(error: Exception) -> Failure:
    if isinstance(error, PlaitError):
        return Failure(type(error).__name__, str(error), getattr(error, "param", None))
    return Failure(EngineDeadError.__name__, f"The engine failed: {error!r}")


class Ready(_Message):
    info: EngineInfo


class Stepped(_Message):
    progress: Progress


class Refused(_Message):
    request_id: int
    failure: Failure


class Returned(_Message):
    call_id: int
    value: Any
    failure: Failure | None = None


ToEngine = Start | SupplyTokenizer | Add | SupplyImage | Abort | CutShort | Call | Stop
FromEngine = Ready | Failure | Stepped | Refused | Returned


def _encode_array(value: object) -> object:
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(f"cannot send a {type(value).__name__}")
    return value.dtype.str, value.shape, value.tobytes()


def _decode_array(_: type, value: Any) -> object:
    dtype, shape, data = value
    return np.frombuffer(data, dtype).reshape(shape)


class Channel:
    """One end of the connection. One thread may send while another receives."""

    def __init__(self, descriptor: int, incoming: object) -> None:
        self._connection = Connection(descriptor)
        self._encoder = msgspec.msgpack.Encoder(enc_hook=_encode_array)
        self._decoder = msgspec.msgpack.Decoder(incoming, dec_hook=_decode_array)

    def encode(self, message: msgspec.Struct) -> bytes:
        return self._encoder.encode(message)

    def send_encoded(self, message: bytes) -> None:
        self._connection.send_bytes(message)

    def send(self, message: msgspec.Struct) -> None:
        self.send_encoded(self.encode(message))

    def receive(self) -> Any:
        """The next message, or None once the other end is gone."""
        try:
            return self._decoder.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            return None

    def close(self) -> None:
        self._connection.close()
