"""What an HTTP connection and a session have in common. Every call is encoded here."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar
from urllib.parse import quote

from .._data import safetensors
from .._data.arrays import to_json
from .call import Body, Call, Refusal, Reply
from .wire import Wire

_NOTHING_ENCODED: tuple[object, object, object, str] = (None, None, None, "")


class Channel(ABC):
    """An open connection to a server, for one thread at a time. It must be abandoned after any exception."""

    transport: ClassVar[str]

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._wait, self._wait_query = -1.0, ""
        self._last = _NOTHING_ENCODED

    @abstractmethod
    def send(self, call: Call, begin_attempt: Callable[[], str] | None = None) -> None:
        """Calls `begin_attempt` once the inputs are encoded, and adds its result to the query."""

    @abstractmethod
    def receive(self) -> Reply | Refusal:
        """Returns the answer to the oldest call."""

    def set_wait(self, seconds: float, silence: float) -> None:
        """Sets how long the server may keep each later call waiting for its table, and then be silent."""
        if seconds != self._wait:
            self._wait, self._last = seconds, _NOTHING_ENCODED
            self._wait_query = f"&timeout={math.ceil(seconds * 1000)}ms" if seconds else ""
        self.wire.silence = math.ceil(seconds) + silence

    def exchange(
        self, call: Call, wait: float, silence: float, begin_attempt: Callable[[], str] | None = None
    ) -> Reply | Refusal:
        """Sends one call and returns its answer, or abandons the channel."""
        try:
            self.set_wait(wait, silence)
            self.send(call, begin_attempt)
            return self.receive()
        except BaseException:  # Ctrl-C too
            self.abandon()
            raise

    def abandon(self) -> None:
        """Closes, and withdraws a call that is waiting even if a forked child has the socket too."""
        self.wire.hang_up()
        self.close()

    def close(self) -> None:
        self.wire.close()

    def _encode(self, call: Call, begin_attempt: Callable[[], str] | None) -> tuple[str, Body, str]:
        """Returns the route with its query, the body, and the places of any inputs on a GPU."""
        path, verb, params, target = self._last
        if call.params is not params or call.verb is not verb or call.path is not path:
            pairs = [f"&{key}={_spell(value)}" for key, value in call.params.items() if value is not None]
            target = call.route + "".join(pairs) + self._wait_query
            self._last = call.path, call.verb, call.params, target
        body: Body = ()
        places = ""
        if (inputs := call.inputs) is not None:
            if call.verb.is_json:
                body = [to_json(inputs)]
            elif type(inputs) is dict:
                body = safetensors.encode(inputs) if inputs else ()
            else:
                body, places = inputs.encode(self)
        if (seed := call.seed) is not None:
            target += f"&seed={seed if type(seed) is int else _spell(seed)}"
        if call.epoch:
            target += f"&epoch={_quote(call.epoch)}"
        if stamp := call.stamp:
            target += f"&writer={stamp[0]}&seq={stamp[1]}&keep=false"
        elif begin_attempt:
            target += begin_attempt()  # last, so that inputs that cannot be encoded leave no doubt
        return target.replace("&", "?", 1), body, places


def _spell(value: Any) -> str:
    if type(value) is int:
        return str(value)
    if hasattr(value, "item"):  # a NumPy or torch scalar
        value = value.item()
    return str(value).lower() if isinstance(value, bool) else _quote(str(value))


@lru_cache(maxsize=256)
def _quote(text: str) -> str:
    return quote(text, safe=",")
