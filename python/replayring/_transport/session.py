"""One session with a server on this machine: a Unix socket for requests, and slots for tensors."""

import json
import logging
import os
import re
import select
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np

from .._data.arrays import Array
from .._errors import Error, from_reply
from . import fork
from .http import Response
from .slots import HostSlot, Layout, Slot, parse_layout

_HELLO, _MAP, _CALL = 1, 2, 3
_CHAINED, _ON_GPU, IDS_TO_HOST = 1, 2, 4
_OK = 200
_REQUEST = struct.Struct("<BBBBIQ")  # operation, flags, slot, the body's slot, length of the text, size
_REPLY = struct.Struct("<BBHIQ")  # operation, slot, status, length of the text, size
_HEADER_BYTES = 16
_DESCRIPTOR = struct.Struct("i")
_TIMEVAL = struct.Struct("ll")
_READ_BYTES = 4096
_BODY_SLOT, GPU_INPUTS_SLOT = 255, 254
_SHARE_FROM_BYTES = 1 << 15  # a smaller body goes through the socket as quickly
SPARE_SLOTS = 3  # for the reply that is due, the batch before it, and one that is always free
_MOST_MISFITS = 64
_HELLO_SECONDS = 10.0
_NO_BODY: Array = np.empty(0, np.uint8)

_logger = logging.getLogger("replayring")

Body = Sequence[bytes | memoryview]
_Made = TypeVar("_Made")


class Link:
    """It answers in the order of its requests, and must be closed after any exception."""

    def __init__(self, name: str, ticket: str) -> None:
        if not re.fullmatch(r"@replayring-\w+", name):  # a server must not send us to another program
            raise ConnectionRefusedError(f"{name!r:.80} is not a socket of replayring")
        self._socket = socket.socket(socket.AF_UNIX)
        self._inbox, self._at = b"", 0
        self._descriptors: deque[int] = deque()
        self._layout: Layout | None = None
        self._free: list[Slot] = []
        self._lent: list[Slot] = []
        self._due: deque[Slot | None] = deque()  # for each call that is not yet answered
        self._body_slot: HostSlot | None = None
        self.gpu_inputs: object = None  # kept here for whichever table uses the link next
        self._next_free = -1  # the latest, which is still in the cache
        self._maps_due = 0
        self._slot_size = self._body_size = 0
        self._misfit_sizes: dict[str, int] = {}  # of samples that had no room, by table and n
        self._silence = 0.0
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        fork.watch(self)
        try:
            self._socket.setblocking(True)
            self.set_silence(_HELLO_SECONDS)
            self._socket.connect("\0" + name.removeprefix("@"))
            self._send(_HELLO, 0, 0, ticket.encode())
            _, _, status, text, _ = self._next_reply()
            if status != _OK:
                raise ConnectionRefusedError(json.loads(text)["detail"])
        except BaseException:
            self.close()
            raise

    def _after_fork(self) -> None:
        self.close()  # or the server would not see the parent die

    def set_silence(self, seconds: float) -> None:
        """Has the kernel time the socket, where Python's own timeout would poll before every call."""
        if seconds != self._silence:
            self._silence = seconds
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, _TIMEVAL.pack(int(seconds), 0))

    def is_usable(self) -> bool:
        """Reports whether an idle link is still open. It becomes readable when the server closes it."""
        return self._socket.fileno() >= 0 and not self._poller.poll(0)

    def exchange(self, target: str, body: Body, silence: float, on_gpu: str = "") -> Response:
        """Makes one call. A sample gets slots when it is repeated, so a single large one maps nothing.

        `on_gpu` lists the places of further inputs in `gpu_inputs`.
        """
        self.set_silence(silence)
        if on_gpu:
            self._send_call(f"{target}\n{on_gpu}".encode(), body, None, _ON_GPU)
            return self.receive()
        if "/sample?" not in target:
            self._send_call(target.encode(), body, None)
            return self.receive()
        kind = target.partition("&")[0]
        if self._misfit_sizes.get(kind, 0) > self._slot_size:
            self.reserve(0, self._misfit_sizes[kind])
        self._send_call(target.encode(), body, self._take_slot())
        response = self.receive()
        if response.size > self._slot_size:
            if len(self._misfit_sizes) >= _MOST_MISFITS:
                self._misfit_sizes.clear()
            self._misfit_sizes[kind] = response.size
        return response

    def reserve(self, prefetch: int, size: int) -> bool:
        """Maps the slots for that many calls ahead, or none. No call may be unanswered."""
        self._await_maps()  # or a slot that is on its way would share its number with a new one
        self._slot_size = size
        numbers = range(1, prefetch + SPARE_SLOTS + 1)
        self._free, self._lent = [], []
        for number in numbers:
            if not self._map_now(number, size):
                self._free = []
                for other in numbers:
                    self.unmap(other)
                return False
        return True

    def map_apart(self, number: int, size: int, text: str, make: Callable[[int, int, bytes], _Made]) -> _Made:
        """Maps a slot with `make`, which gets its descriptor, size and mark. No call may be unanswered.

        After an `Error` the slot is not mapped, and the link can still be used.
        """
        self._await_maps()
        self._send_map(number, size, text.encode())
        _, _, status, mark, size = self._next_reply()
        self._maps_due -= 1
        try:
            return self._open_slot(status, mark, size, make)
        except Error:
            self.unmap(number)
            raise

    def unmap(self, number: int) -> None:
        self._map_now(number, 0)

    def use_in_turn(self, slots: list[Slot]) -> None:
        """Takes slots in place of `reserve`. The longest free goes first, as the likeliest to be idle."""
        self._free, self._next_free = slots, 0

    def send_ahead(self, target: bytes, body: bytes) -> None:
        """Sends a call behind the unanswered ones. If any is refused, the server runs no later one."""
        slot = self._take_slot()
        # The body goes in a slot, since a full socket would block until the calls ahead have stopped waiting.
        flags, number, body_slot = (slot.flags, slot.number, slot.load(body)) if slot else (0, 0, 0)
        head = _REQUEST.pack(_CALL, _CHAINED | flags, number, body_slot, len(target), len(body)) + target
        self._due.append(slot)
        self._socket.sendall(head if body_slot else head + body, socket.MSG_NOSIGNAL)

    def receive(self) -> Response:
        """Returns the reply to the oldest call."""
        operation, number, status, text, size = self._next_reply()
        while operation == _MAP:
            self._adopt(number, status, text, size)
            operation, number, status, text, size = self._next_reply()
        slot = self._due.popleft()
        if status != _OK:
            self._put_back(slot)
            return Response(status, None, np.frombuffer(text, np.uint8))
        if text:
            self._layout = parse_layout(text)
        layout = self._layout
        assert layout is not None
        if slot is None or not number:
            tensors = layout.name(layout.views(self._read_results(size)))
            self._put_back(slot)
        elif slot.may_lend and self._can_spare_a_slot():
            tensors = slot.lend(layout)
            self._lent.append(slot)
        else:
            tensors = slot.copy(layout, size)
            self._free.append(slot)
        return Response(_OK, layout.epoch, _NO_BODY, tensors, size)

    def stop_sending(self) -> None:
        """Withdraws the calls that wait for their table. Any thread may call it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def drain(self, seconds: float) -> None:
        """Returns when the server has ended the session, and so runs none of its calls any more."""
        self.stop_sending()
        with suppress(OSError):
            self.set_silence(seconds)
            while self._socket.recv(1 << 16):
                pass

    def hang_up(self) -> None:
        """Any thread may call it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """A slot is unmapped when the last view of it goes."""
        self._socket.close()
        self._free, self._lent, self._due = [], [], deque()
        self._body_slot = self.gpu_inputs = None
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _take_slot(self) -> Slot | None:
        if self._lent:
            self._reclaim()
        return self._free.pop(self._next_free) if self._free else None

    def _put_back(self, slot: Slot | None) -> None:
        if slot:
            self._free.append(slot)

    def _can_spare_a_slot(self) -> bool:
        """Lends two slots at most, so that each call that is held back for its priorities still finds one."""
        if not self._free or len(self._lent) >= SPARE_SLOTS - 1:
            self._reclaim()
        return bool(self._free) and len(self._lent) < SPARE_SLOTS - 1

    def _reclaim(self) -> None:
        held: list[Slot] = []
        for slot in self._lent:
            in_use = slot.is_held()  # first: a fork after this finds nothing to inherit
            if slot.is_spent():
                self._send_map(slot.number, slot.size)
            else:
                (held if in_use else self._free).append(slot)
        self._lent = held

    def _send_call(self, target: bytes, body: Body, slot: Slot | None, flags: int = 0) -> None:
        size, number = sum(map(len, body)), slot.number if slot else 0
        shared = self._slot_for_body(size) if size >= _SHARE_FROM_BYTES and not flags else None
        source = _BODY_SLOT if shared else GPU_INPUTS_SLOT if flags else 0
        self._due.append(slot)
        head = _REQUEST.pack(_CALL, flags, number, source, len(target), size) + target
        if shared:
            shared.memory.seek(0)
            for piece in body:
                shared.memory.write(piece)
            body = ()
        for piece in [b"".join((head, *body))] if size < _SHARE_FROM_BYTES else (head, *body):
            self._socket.sendall(piece, socket.MSG_NOSIGNAL)

    def _slot_for_body(self, size: int) -> HostSlot | None:
        """Grows the slot at the second body that does not fit, so that a single large one maps nothing."""
        slot, last, self._body_size = self._body_slot, self._body_size, size
        room = slot.size if slot else 0
        if size > room and last > room:
            self._body_slot = None
            self._map_now(_BODY_SLOT, size + size // 4)
        return self._body_slot if self._body_slot and size <= self._body_slot.size else None

    def _send(self, operation: int, number: int, size: int, text: bytes = b"") -> None:
        self._socket.sendall(
            _REQUEST.pack(operation, 0, number, 0, len(text), size) + text, socket.MSG_NOSIGNAL
        )

    def _send_map(self, number: int, size: int, text: bytes = b"") -> None:
        self._maps_due += 1
        self._send(_MAP, number, size, text)

    def _map_now(self, number: int, size: int) -> bool:
        self._send_map(number, size)
        return self._await_maps()

    def _await_maps(self) -> bool:
        """Reports whether the last gave a slot."""
        mapped = False
        while self._maps_due:
            mapped = self._adopt(*self._next_reply()[1:])
        return mapped

    def _adopt(self, number: int, status: int, text: bytes, size: int) -> bool:
        """Takes the reply to a request for a slot."""
        self._maps_due -= 1
        if status == _OK and not size:
            return False
        try:
            slot = self._open_slot(status, text, size, partial(HostSlot, number))
        except (Error, OSError) as error:
            _logger.debug("no slot of shared memory, so tensors go through the socket: %s", error)
            return False
        if number == _BODY_SLOT:
            self._body_slot = slot
        else:
            self._free.append(slot)
        return True

    def _open_slot(
        self, status: int, text: bytes, size: int, make: Callable[[int, int, bytes], _Made]
    ) -> _Made:
        if status != _OK:
            raise from_reply(status, text)
        if not self._descriptors:
            raise Error("the slot's descriptor did not arrive: too many files are open")
        descriptor = self._descriptors.popleft()
        try:
            return make(descriptor, size, text)
        finally:
            os.close(descriptor)

    def _next_reply(self) -> tuple[int, int, int, bytes, int]:
        if len(self._inbox) - self._at < _HEADER_BYTES:
            self._fill(_HEADER_BYTES)
        operation, number, status, length, size = _REPLY.unpack_from(self._inbox, self._at)
        self._at += _HEADER_BYTES
        if not length:
            return operation, number, status, b"", size
        self._fill(length)
        self._at += length
        return operation, number, status, self._inbox[self._at - length : self._at], size

    def _fill(self, count: int) -> None:
        while len(self._inbox) - self._at < count:
            data = self._receive_with_descriptors() if self._maps_due else self._socket.recv(_READ_BYTES)
            if not data:
                raise ConnectionResetError("the server ended the session")
            self._inbox, self._at = self._inbox[self._at :] + data, 0

    def _receive_with_descriptors(self) -> bytes:
        room = socket.CMSG_SPACE(_DESCRIPTOR.size)
        data, controls, _, _ = self._socket.recvmsg(_READ_BYTES, room, socket.MSG_CMSG_CLOEXEC)
        for _, _, numbers in controls:
            self._descriptors.extend(number for (number,) in _DESCRIPTOR.iter_unpack(numbers))
        return data

    def _read_results(self, size: int) -> Array:
        results = np.empty(size, np.uint8)
        early = self._inbox[self._at : self._at + size]
        self._at += len(early)
        results.data[: len(early)] = early
        rest = results.data[len(early) :]
        while rest:
            count = self._socket.recv_into(rest)
            if not count:
                raise ConnectionResetError("the server ended the session")
            rest = rest[count:]
        return results
