"""Knows whether a change was applied, was not applied, or is in doubt."""

import secrets
from http import HTTPStatus

from .call import Refusal, Reply
from .verbs import Verb

# These refusals show that no earlier attempt is in effect either: the server has looked the seq up, or the
# call can never succeed, or the table that it may have changed is gone. Others, such as a body that is too
# large or a wrong token, come before the server looks.
_CONCLUSIVE = ("aborted", "conflict", "invalid", "not_found")
_PROXY_GOT_NO_ANSWER = (HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT)


class Sequencer:
    """Numbers one writer's changes, so that a server applies each once however often it is sent.

    A change is in doubt from just before it is sent until an answer settles it, so an exception anywhere in
    between leaves it in doubt. The next call under this sequencer must then be that same change, whole: the
    server would take any other for a repeat, and drop it.
    """

    def __init__(self) -> None:
        self._writer, self._seq = secrets.token_hex(12), 0
        self._url = ""
        self._unanswered = 0  # attempts at the current seq that may have been applied

    @property
    def is_in_doubt(self) -> bool:
        return self._unanswered > 0

    def use_server(self, url: str) -> None:
        """A change that moves to another shard is new there, so it starts with no doubt."""
        if url != self._url:
            self._url, self._unanswered = url, 0

    def begin_attempt(self) -> str:
        """Returns what the attempt adds to its query."""
        self._unanswered += 1
        return f"&writer={self._writer}&seq={self._seq}"

    def record(self, verb: Verb, answer: Reply | Refusal) -> None:
        if isinstance(answer, Reply) or answer.error.code == "already_applied":
            self._seq, self._unanswered = self._seq + 1, 0
        elif answer.error.code in _CONCLUSIVE or (verb.waits and answer.error.code == "not_ready"):
            self._unanswered = 0
        elif answer.status not in _PROXY_GOT_NO_ANSWER:
            self._unanswered -= 1
