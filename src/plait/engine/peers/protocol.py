"""What workers say to each other over TCP. docs/disaggregation.md describes it.

Every frame is MessagePack, decoded into the types below and nothing else.
"""

import contextlib
import hmac
import math
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import msgspec

from plait.cache.boundaries import ANYWHERE, Boundaries
from plait.cache.spec import Kind
from plait.config.options import Options

VERSION = 1
_MAGIC = b"plait\1"
_HEADER = struct.Struct("<6sHI")
_HANDSHAKE_BYTES, _MESSAGE_BYTES = 4 << 10, 64 << 20
_HANDSHAKE_SECONDS = 10
# Where the other side has nothing to compute, this much silence means that it is frozen.
_SILENCE_SECONDS = 10

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Runs = tuple[tuple[Count, Count], ...]
"""Each is (first, length)."""


class PeerError(Exception):
    """The other worker cannot be used, for the reason given."""


def check_version(version: int) -> None:
    if version != VERSION:
        raise PeerError(f"it speaks version {version} of the protocol, and this worker {VERSION}")


class _Message(msgspec.Struct, tag=True, frozen=True):
    pass


class Challenge(_Message, frozen=True):
    nonce: bytes


class Hello(_Message, frozen=True):
    nonce: bytes
    proof: bytes
    identity: dict[str, str]
    transport: str


class Welcome(_Message, frozen=True):
    proof: bytes


class Refusal(_Message, frozen=True):
    reason: str


class Order(_Message, frozen=True):
    """Asks the prefill scheduler to compute a prompt. Each of `ranks` decode ranks sends it."""

    ticket: int
    ranks: Count
    tokens: bytes
    salt: str
    hints: tuple[Count, ...]
    conversation: str | None
    images: bytes = b""
    """`OrderedImages`, if `tokens` has the keys of any."""
    boundaries: Boundaries = ANYWHERE


class Accepted(_Message, frozen=True):
    layout: bytes
    """The number and the `CacheArray`s of each prefill rank that will hold a part."""


class Piece(NamedTuple):
    array: str
    runs: Runs
    """Indices along the array's shard axis, within one rank's shard."""


class Pull(_Message, frozen=True):
    """Asks one prefill rank to send these pieces."""

    ticket: int
    first_token: Count
    pieces: tuple[Piece, ...]
    room_bytes: Count


class Batch(_Message, frozen=True):
    """Tokens `start` to `end` of every paged piece; or else the state pieces `start` to `end`."""

    kind: Kind
    start: Count
    end: Count
    address: int = 0
    """With NIXL, where to read it. With TCP, its bytes follow."""


class Agent(_Message, frozen=True):
    metadata: bytes
    memory: str
    device: int


class Received(_Message, frozen=True):
    pass


class Done(_Message, frozen=True):
    reuse: Annotated[tuple[Count, ...], msgspec.Meta(min_length=6, max_length=6)]


_DECODER = msgspec.msgpack.Decoder(reduce(or_, _Message.__subclasses__()))
M = TypeVar("M", bound=_Message)


@dataclass(frozen=True)
class PeerSettings:
    """What two workers must agree on."""

    identity: dict[str, str]
    key: str | None
    transport: str
    timeout_seconds: float

    def proof(self, side: bytes, nonce: bytes) -> bytes:
        return hmac.digest(self.key.encode(), side + nonce, "sha256") if self.key else b""

    def mismatch(self, hello: Hello) -> str | None:
        """Why this prefill worker must refuse `hello`. Extras, such as an MTP head, are fine."""
        for name, wanted in hello.identity.items():
            if (own := self.identity.get(name, "none")) != wanted:
                return f"its {name} is {own}, and the decode worker's is {wanted}"
        if hello.transport not in ("tcp", self.transport):
            return f"it was not started with --transport {hello.transport}"
        return None


def key_among_workers(options: Options) -> str | None:
    return options.peer_key or (options.admin_key if options.has_tenants else options.own_key)


def peer_settings(options: Options, identity: dict[str, str]) -> PeerSettings:
    return PeerSettings(
        identity, key_among_workers(options), options.transport, options.transfer_timeout
    )


class PeerConnection:
    """A connection on which nothing waits past a deadline. Failures are PeerError or OSError."""

    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._socket, self.deadline = connection, deadline
        self.transport, self._authenticated = "tcp", False

    @classmethod
    def to(cls, address: tuple[str, int], deadline: float) -> "PeerConnection":
        seconds = min(_HANDSHAKE_SECONDS, max(deadline - time.monotonic(), 1e-3))
        return cls(socket.create_connection(address, seconds), deadline)

    def introduce(self, settings: PeerSettings) -> None:
        """The client's side of the handshake. `admit` is the server's."""
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        proof = settings.proof(b"decode", self.expect(Challenge).nonce)
        nonce = secrets.token_bytes(16)
        self.send(Hello(nonce, proof, settings.identity, settings.transport))
        if not hmac.compare_digest(self.expect(Welcome).proof, settings.proof(b"prefill", nonce)):
            raise PeerError("it does not have this worker's key")
        self._authenticated, self.transport = True, settings.transport

    def admit(self, settings: PeerSettings) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send(Challenge(nonce := secrets.token_bytes(16)))
        hello = self.expect(Hello)
        has_key = hmac.compare_digest(hello.proof, settings.proof(b"decode", nonce))
        if why := settings.mismatch(hello) if has_key else "the two workers have different keys":
            self.send(Refusal(why))
            raise PeerError(why)
        self.send(Welcome(settings.proof(b"prefill", hello.nonce)))
        self._authenticated, self.transport = True, hello.transport
        self.deadline = time.monotonic() + settings.timeout_seconds

    def send(self, message: _Message) -> None:
        body = msgspec.msgpack.encode(message)
        self.send_bytes(_HEADER.pack(_MAGIC, VERSION, len(body)) + body)

    def send_bytes(self, data: Any) -> None:
        """Gives up on a frozen reader early, since `data` may be a buffer that others need."""
        left = memoryview(data)
        while left:
            self._socket.settimeout(min(self.seconds_left, _SILENCE_SECONDS))
            left = left[self._socket.send(left) :]

    def receive(self) -> Any:
        self.receive_into(header := bytearray(_HEADER.size), slow=self._authenticated)
        magic, version, size = _HEADER.unpack(header)
        if magic != _MAGIC or size > (_MESSAGE_BYTES if self._authenticated else _HANDSHAKE_BYTES):
            raise PeerError("it does not speak plait's protocol")
        check_version(version)
        self.receive_into(body := bytearray(size))
        try:
            message = _DECODER.decode(body)
        except msgspec.DecodeError as error:
            raise PeerError(f"it sent a bad message: {error}") from error
        if isinstance(message, Refusal):
            raise PeerError(message.reason)
        return message

    def expect(self, kind: type[M]) -> M:
        if not isinstance(message := self.receive(), kind):
            raise PeerError(f"it sent {type(message).__name__} in place of {kind.__name__}")
        return message

    def receive_into(self, buffer: Any, *, slow: bool = False) -> None:
        """With `slow`, silence is allowed until the deadline, as a prefill may come first."""
        left, most_seconds = memoryview(buffer), math.inf if slow else _SILENCE_SECONDS
        while left:
            self._socket.settimeout(min(self.seconds_left, most_seconds))
            if not (count := self._socket.recv_into(left)):
                raise PeerError("it closed the connection")
            left = left[count:]

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def seconds_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise PeerError("--transfer-timeout has passed")
        return left

    def abort(self) -> None:
        """Fail whatever waits on this connection. Any thread may call this."""
        self.deadline = -math.inf
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()


def listen(host: str, settings: PeerSettings, serve: Callable[[PeerConnection], None]) -> int:
    """Listen on a free port, and return it. Each connection gets a thread."""
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family, backlog=4096)

    def greet(connection: socket.socket) -> None:
        peer = PeerConnection(connection, time.monotonic() + _HANDSHAKE_SECONDS)
        # The decode worker reports what went wrong, and computes the prompt itself.
        with peer, contextlib.suppress(PeerError, OSError):
            peer.admit(settings)
            serve(peer)

    def accept() -> None:
        while True:
            try:
                threading.Thread(target=greet, args=(listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # Out of descriptors or threads, for now.
                time.sleep(0.1)

    threading.Thread(target=accept, daemon=True).start()
    return int(listener.getsockname()[1])
