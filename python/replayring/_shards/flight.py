"""Asks many shards for samples at once, with no thread for each."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from .._errors import NotReadyError, UnavailableError
from .._transport import threads
from .._transport.call import Call, Reply
from .._transport.channel import Channel
from .._transport.http import CONNECTION_ERRORS
from .._transport.retry import Options
from .members import Shards

Answer = Reply | str  # or why the shard is not ready


class _Sent(NamedTuple):
    channel: Channel
    call: Call  # with the priorities that ride on it
    epoch: str  # the shard's, as it was known then


class Flight:
    """Samples that are on their way. They go out on idle channels, and their replies wait in the sockets.

    Whatever is unusual, such as connecting or a refusal, is left to an ordinary call on a thread.
    """

    def __init__(self, shards: Shards, options: Options) -> None:
        self._shards, self._options = shards, options
        self._calls: Mapping[int, Call] = {}
        self._sent: dict[int, _Sent] = {}

    def send(self, calls: Mapping[int, Call]) -> None:
        """`land` or `abandon` must follow, even after an exception."""
        self._calls, shards, cancel = calls, self._shards, self._options.cancel
        for index, bare in calls.items():
            call = shards.owed[index].carried_by(bare)
            if call and (channel := shards.servers[index].dialer.idle_for_tensors()):
                self._sent[index] = _Sent(channel, call, shards.epochs[index])
                if cancel:
                    cancel.channels.add(channel)
                try:
                    channel.set_wait(0, self._options.silence)
                    channel.send(call)
                except CONNECTION_ERRORS:
                    self._release(index).abandon()

    def land(self) -> dict[int, Answer]:
        """Returns the answers, and leaves out the shards that are down."""
        if self._options.is_cancelled:
            raise UnavailableError("the sample was cancelled")
        deadline = time.monotonic() + self._options.silence
        outcomes = self._ask([index for index in self._calls if index not in self._sent])
        for index in list(self._sent):
            if (outcome := self._receive(index, deadline)) is not None:
                outcomes[index] = outcome
        outcomes |= self._ask([index for index in self._calls if index not in outcomes])
        return self._shards.sift({index: outcomes[index] for index in self._calls}, self._options)

    def abandon(self) -> None:
        for index in list(self._sent):
            self._release(index).abandon()

    def _release(self, index: int) -> Channel:
        channel = self._sent.pop(index).channel
        if cancel := self._options.cancel:
            cancel.channels.discard(channel)
        return channel

    def _receive(self, index: int, deadline: float) -> Answer | Exception | None:
        """Returns None if the shard must be asked again. All silent shards share one deadline."""
        (channel, call, epoch), server = self._sent[index], self._shards.servers[index]
        try:
            if time.monotonic() > deadline and channel.wire.is_quiet():
                raise TimeoutError("timed out")
            answer = channel.receive()
        except CONNECTION_ERRORS as error:
            self._release(index).abandon()
            is_silent = isinstance(error, TimeoutError)
            return UnavailableError(f"{server.url} is unavailable ({error})") if is_silent else None
        server.dialer.keep(self._release(index))
        if type(answer) is Reply:
            self._shards.owed[index].forget(call.stamp)
            return self._shards.adopt(index, answer, epoch)
        return None

    def _ask(self, indexes: list[int]) -> dict[int, Answer | Exception]:
        return threads.run_each(self._ask_one, indexes) if indexes else {}

    def _ask_one(self, index: int) -> Answer:
        try:
            return self._shards.call(index, self._calls[index], self._options)
        except NotReadyError as error:
            if not self._calls[index].params["n"]:  # no table holds that back, so the server is overloaded
                raise
            return str(error)
