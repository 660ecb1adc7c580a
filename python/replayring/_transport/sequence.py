"""Knows whether a change was applied, was not applied, or is in doubt."""

import secrets
from http import HTTPStatus

from .._errors import AlreadyAppliedError, Error
from . import fork
from .call import Call, Refusal
from .verbs import WITHDRAW, Verb

# A definition takes no seq. After one of these refusals, no earlier attempt at it is in effect either.
_CONCLUSIVE = ("conflict", "invalid", "not_found")


def new_writer_name() -> str:
    return secrets.token_hex(12)


class Sequencer:
    """Numbers one writer's changes, so that a server applies each once however often it is sent.

    A change may have been applied from just before it is sent until a refusal shows otherwise, so an
    exception anywhere leaves that known. Until `next_change`, every call must be that same change, whole.
    """

    def __init__(self, *, takes_any_reply: bool = False) -> None:
        """With `takes_any_reply`, a refused change leaves its seq to the next, even after a lost attempt.

        Should that attempt still arrive, the next change gets its reply.
        """
        self._takes_any_reply = takes_any_reply
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self._writer, self.url = new_writer_name(), ""
        self._seqs: dict[str, int] = {}  # by server, since a server takes a skipped seq for a lost request
        self._acknowledged: dict[str, int] = {}
        self._unrefused = 0  # attempts at the current change
        self._was_in_doubt = False

    @property
    def may_have_applied(self) -> bool:
        """Whether the current change is, or may be, in effect on the server at `url`."""
        return self._unrefused > 0

    def next_change(self) -> None:
        """Moves on. Once a later change is applied, the server ignores any attempt still on its way."""
        if self._unrefused or (self._was_in_doubt and not self._takes_any_reply):
            self._seqs[self.url] = self._seqs.get(self.url, 0) + 1
            self._unrefused, self._was_in_doubt = 0, False

    def use_server(self, url: str) -> None:
        """Only a change that was not applied may move to another shard."""
        if url != self.url:
            assert not self._unrefused
            self.next_change()
            self.url = url

    def begin_attempt(self, verb: Verb, last_applied: tuple[str, int] | None) -> str:
        """Returns what the attempt adds to its query.

        A server that lacks the change that it acknowledged last has been rewound, and must end its streams.
        """
        self._unrefused += 1
        if verb.is_json:
            return ""
        seq, acknowledged = self._seqs.get(self.url, 0), self._acknowledged.get(self.url, -1)
        query = f"&writer={self._writer}&seq={seq}"
        if seq != acknowledged + 1:  # a change was given up, and its seq must not pass for a lost one
            return f"{query}&after={self._writer}:{acknowledged}"
        if last_applied and last_applied[0] != self._writer:
            return f"{query}&after={last_applied[0]}:{last_applied[1]}"
        return query

    def acknowledge(self) -> tuple[str, int]:
        """Notes that the current change was applied, and returns its writer and its seq."""
        self._acknowledged[self.url] = seq = self._seqs.get(self.url, 0)
        return self._writer, seq

    def needs_withdrawal(self, verb: Verb) -> bool:
        """Follows a refusal. If an earlier attempt may still arrive, the doubt lasts until a withdrawal."""
        if needed := self._was_in_doubt and not self._takes_any_reply and not verb.is_json:
            self._unrefused = 1
        return needed

    def withdrawal(self) -> Call:
        """Returns the call that closes the current change's seq, and says whether it had been applied."""
        return Call(f"/v1/writers/{self._writer}", WITHDRAW, {"seq": self._seqs.get(self.url, 0)})

    def record(self, verb: Verb, refusal: Refusal) -> Error:
        """Learns from the refusal of an attempt, and returns the error that it amounts to."""
        status, error, applied, is_foreign = refusal
        has_failed = status >= HTTPStatus.INTERNAL_SERVER_ERROR
        if isinstance(error, AlreadyAppliedError):
            return error
        if applied and not has_failed and status != HTTPStatus.TOO_MANY_REQUESTS:
            return AlreadyAppliedError(f"the {verb.name} was applied, but its reply was lost: {error}")
        if applied is False or (verb.is_json and error.code in _CONCLUSIVE):
            self._unrefused, self._was_in_doubt = 0, self._was_in_doubt or self._unrefused > 1
        elif applied is None and not (is_foreign and has_failed):
            self._unrefused -= 1  # the server turned this attempt away before it looked the seq up
        return error
