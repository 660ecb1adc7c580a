"""A session with a server on this machine: a Unix socket for calls, and shared slots for tensors."""

import os
import re
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .._data.axes import has_lengths
from .._data.safetensors import RaggedColumns, Unjoined
from .._errors import Error, logger
from . import fork
from .call import Call, Refusal, Reply, read_refusal
from .session import CALL, MAP, OK, READ_BYTES, REQUEST, Session, parse_layout
from .slots import HostSlot, Slot, with_headroom
from .wire import Wire

_ON_GPU, IDS_TO_HOST = 2, 4  # flags
_DESCRIPTOR = struct.Struct("i")
_BODY_SLOT, GPU_INPUTS_SLOT = 255, 254
COMPANION_OFFSET = 128  # added to the number of a slot on a GPU, it gives its companion in host memory
_SHARE_FROM_BYTES = 1 << 15  # a smaller body goes through the socket as quickly
_MOST_LENT = 2  # a `for` loop still holds one batch while it gets the next
_SPARE_SLOTS = _MOST_LENT + 1  # and one for the reply that is asked for
_MOST_MISFITS = 64
_DRAIN_SECONDS = 2.0
_REFUSED_SECONDS = 60.0  # before asking again for slots of a size that was refused

_Made = TypeVar("_Made")


class SharedSession(Session):
    """A session whose bodies and results lie in slots.

    A slot for replies is free, or due (an unanswered call names it), or lent (the caller may still hold
    the reply in it). A call that finds no free slot gets its reply through the socket.
    """

    transport = "shared"
    _look_ahead = 0  # the next header may come with a descriptor

    def __init__(self, name: str, ticket: str, silence: float) -> None:
        if not re.fullmatch(r"@replayring-\w+", name):  # a server must not send us to another program
            raise ConnectionRefusedError(f"{name!r:.80} is not a socket of replayring")
        self.gpu_inputs: object = None  # the slot for CUDA inputs, which any table on that GPU may use
        self._next_free = -1
        self._descriptors: deque[int] = deque()
        self._free: list[Slot] = []
        self._lent: list[Slot] = []
        self._due: deque[Slot | None] = deque()
        self._body_slot: HostSlot | None = None
        self._maps_due = self._slot_size = self._last_body_size = 0
        self._misfit_sizes: dict[str, int] = {}  # of replies that had no room in a slot, by kind of call
        self._last_kind = ""
        self._outgrown: dict[int, tuple[int, int]] = {}  # by number: a growing slot's old and new sizes
        self._refused_size, self._refused_until = 0, 0.0
        self.on_misfit: Callable[[int], None] | None = None  # hears the size of a reply that no GPU slot held
        super().__init__(Wire(socket.socket(socket.AF_UNIX), silence))
        fork.watch(self)
        try:
            self.wire.socket.connect("\0" + name.removeprefix("@"))
            self.greet(ticket)
        except BaseException:
            self.close()
            raise

    def _after_fork(self) -> None:
        self.close()  # so that the child does not keep the slots

    def send(self, call: Call, begin_attempt: Callable[[], str] | None = None) -> None:
        target, body, places = self._encode(call, begin_attempt)
        flags, size = self._flags, 0
        for piece in body:
            size += len(piece)
        slot = self._take_slot() if flags or self._grow_slots(call, target, 0 if places else size) else None
        number = body_number = 0
        if slot:
            flags, number, body_number = flags | slot.flags, slot.number, slot.load(body, size)
        if body_number:
            body = ()
        elif places:
            flags, body_number, target = flags | _ON_GPU, GPU_INPUTS_SLOT, f"{target}\n{places}"
        elif size >= _SHARE_FROM_BYTES and self._body_slot and self._body_slot.load(body, size):
            body, body_number = (), _BODY_SLOT
        if body and type(call.inputs) is RaggedColumns:
            body = [piece.joined() if isinstance(piece, Unjoined) else piece for piece in body]
        text = target.encode()
        self._due.append(slot)
        head = REQUEST.pack(CALL, flags, number, body_number, len(text), size)
        self.wire.send((head, text, *body), size if body else 0)

    def receive(self) -> Reply | Refusal:
        operation, number, status, text, size = self._next_reply()
        while operation == MAP:
            self._take_replacement(number, status, text, size)
            operation, number, status, text, size = self._next_reply()
        slot = self._due.popleft()
        if not number and slot:  # the call was refused, or its results did not fit
            self._keep_or_grow(slot, size if status == OK else 0)
        if status != OK:
            return self._refusal(status, text)
        if text:
            self._layout = parse_layout(text)
        layout = self._layout
        if slot is None or not number:
            self._note_misfit(size)
            tensors = self._read_results(size)
        elif slot.may_lend and (len(self._lent) < _MOST_LENT or self._reclaim()):
            tensors = slot.lend(layout)
            self._lent.append(slot)
        else:
            tensors = slot.copy(layout, size)
            self._free.append(slot)
        return Reply(tensors, layout.epoch)

    def interrupt(self) -> None:
        """Withdraws the calls that wait. The answers that have come can still be read."""
        with suppress(OSError):
            self.wire.socket.shutdown(socket.SHUT_WR)

    def finish(self) -> None:
        """Closes once the server has ended the session, so that none of its calls can run later."""
        try:
            self.interrupt()
            with suppress(OSError):
                self.wire.silence = _DRAIN_SECONDS
                while self.wire.read(self.wire.socket.recv, 1 << 16):
                    pass
        finally:
            self.close()

    def close(self) -> None:
        """A slot is unmapped when the last view of it goes."""
        super().close()
        self._free, self._lent, self._due = [], [], deque()
        self._body_slot = self.gpu_inputs = None
        while self._descriptors:
            os.close(self._descriptors.pop())

    def use_slots(self, ahead: int, size: int, on_gpu: Callable[[int, int], Slot] | None = None) -> None:
        """Replaces the slots for replies with enough for that many calls ahead. No call may be unanswered.

        They are in host memory, unless `on_gpu` maps each from its number and size. After an `Error` the
        session has none, and can still be used.
        """
        numbers = range(1, 1 + ahead + _SPARE_SLOTS)
        self._free, self._lent, self._slot_size, self.slot_memory = [], [], size, "none"
        try:
            self._free = [(on_gpu or self.map_host_slot)(number, size) for number in numbers]
        except Error:
            for number in numbers:
                self._unmap(number)
                self._unmap(number + COMPANION_OFFSET)
            raise
        self.slot_memory, self._next_free = ("gpu", 0) if on_gpu else ("host", -1)

    def map_slot(self, number: int, size: int, make: Callable[[int, int, bytes], _Made], text: str) -> _Made:
        """Maps a slot with `make`, which gets its descriptor, size and pattern. No call may be unanswered.

        After an `Error` the slot is not mapped, and the session can still be used.
        """
        self._request_slot(number, size, text)
        _, _, status, pattern, size = self._next_reply()
        try:
            return self._open_slot(status, pattern, size, make)
        except Error:
            self._unmap(number)
            raise

    def map_host_slot(self, number: int, size: int) -> HostSlot:
        return self.map_slot(number, size, partial(HostSlot, number), "")

    def _grow_slots(self, call: Call, target: str, body_size: int) -> bool:
        """Prepares for a call outside a pipeline, and reports whether its reply should have a slot.

        A reply or a body gets room the second time that it lacks it, so a single large one maps nothing.
        """
        self._last_kind = kind = target.partition("&")[0] if call.verb.repeats else ""  # the route, and n
        try:
            if kind and self._misfit_sizes.get(kind, 0) > self._slot_size:
                self._resize_slots(self._misfit_sizes[kind])
            if body_size >= _SHARE_FROM_BYTES:
                last, self._last_body_size = self._last_body_size, body_size
                if min(last, body_size) > (self._body_slot.size if self._body_slot else 0):
                    self._body_slot = None
                    self._body_slot = self.map_host_slot(_BODY_SLOT, with_headroom(body_size))
        except Error as error:
            logger.debug("no slot of shared memory, so tensors go through the socket: %s", error)
        return call.verb.repeats

    def _resize_slots(self, size: int) -> None:
        """If the size is refused, a smaller reply may ask for slots again."""
        if self._may_ask_for(size):
            try:
                self.use_slots(0, size)
            except Error:
                self._note_refused(size)
                self._slot_size = 0
                raise

    def _keep_or_grow(self, slot: Slot, size: int) -> None:
        """Takes back an unused slot. A pipeline's replies may grow, with their rows or the table's fields."""
        if not self._flags or size <= slot.size or not self._may_ask_for(wanted := with_headroom(size)):
            self._free.append(slot)
        elif self.slot_memory == "host":
            self._outgrown[slot.number] = slot.size, wanted
            self._request_slot(slot.number, wanted)
        else:  # mapping on a GPU needs an idle session, so the prefetcher must open another
            if self.on_misfit:
                self.on_misfit(size)
            self.interrupt()

    def _take_replacement(self, number: int, status: int, text: bytes, size: int) -> None:
        """Takes the answer to a request in place of a spent or small slot. One that cannot grow is kept."""
        sizes = self._outgrown.pop(number, None)
        try:
            self._free.append(self._open_slot(status, text, size, partial(HostSlot, number)))
        except Error:
            if sizes:
                self._note_refused(sizes[1])
                self._request_slot(number, sizes[0])

    def _may_ask_for(self, size: int) -> bool:
        return size < self._refused_size or time.monotonic() >= self._refused_until

    def _note_refused(self, size: int) -> None:
        self._refused_size, self._refused_until = size, time.monotonic() + _REFUSED_SECONDS

    def _take_slot(self) -> Slot | None:
        """Takes the host slot freed last, which is still in the cache, or the GPU slot idle the longest."""
        if not self._reclaim():
            # Spent slots are replaced only here, ahead of a call, so that an idle session expects no answer.
            for slot in [slot for slot in self._lent if slot.is_spent()]:
                self._lent.remove(slot)
                self._request_slot(slot.number, slot.size)
        return self._free.pop(self._next_free) if self._free else None

    def _reclaim(self) -> bool:
        """Frees the lent slots that the caller has dropped, and reports whether one more may be lent.

        The limit on lending leaves a slot for every later call, even if several are sent at once.
        """
        for slot in self._lent[:]:
            if not slot.is_held():
                self._lent.remove(slot)
                self._free.append(slot)
        return len(self._lent) < _MOST_LENT

    def _request_slot(self, number: int, size: int, text: str = "") -> None:
        self._maps_due += 1
        self._send_control(MAP, number, size, text)

    def _unmap(self, number: int) -> None:
        self._send_control(MAP, number, 0)
        self._next_reply()

    def _open_slot(
        self, status: int, text: bytes, size: int, make: Callable[[int, int, bytes], _Made]
    ) -> _Made:
        """Takes the answer to `_request_slot`."""
        self._maps_due -= 1
        if status != OK:
            raise read_refusal(status, text).error
        if not self._descriptors:
            raise Error("the slot's descriptor did not arrive: too many files are open")
        descriptor = self._descriptors.popleft()
        try:
            return make(descriptor, size, text)
        except OSError as error:  # to the callers, an OSError would mean that the session is broken
            raise Error(f"cannot map the slot: {error}") from error
        finally:
            os.close(descriptor)

    def _read_some(self) -> bytes:
        wire = self.wire
        return wire.read(self._recv_with_descriptors if self._maps_due else wire.socket.recv, READ_BYTES)

    def _recv_with_descriptors(self, count: int) -> bytes:
        room = socket.CMSG_SPACE(_DESCRIPTOR.size)
        data, controls, _, _ = self.wire.socket.recvmsg(count, room, socket.MSG_CMSG_CLOEXEC)
        for _, _, numbers in controls:
            self._descriptors.extend(number for (number,) in _DESCRIPTOR.iter_unpack(numbers))
        return data

    def _note_misfit(self, size: int) -> None:
        """Notes how large a slot the results that come through the socket would have needed."""
        if self._last_kind and size > self._slot_size:
            if len(self._misfit_sizes) >= _MOST_MISFITS:
                self._misfit_sizes.clear()
            self._misfit_sizes[self._last_kind] = (
                with_headroom(size) if has_lengths(self._layout.names) else size
            )
