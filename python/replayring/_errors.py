"""One exception class for each of the server's error codes, and the package's logger."""

import json
import logging
from typing import ClassVar

logger = logging.getLogger("replayring")


class Error(Exception):
    """The base of every error that replayring reports."""

    code: ClassVar[str] = ""


class MalformedError(Error, ValueError):
    """A body could not be parsed."""

    code = "malformed"


class InvalidError(Error, ValueError):
    """A value, a parameter or a definition is wrong. Nothing was changed."""

    code = "invalid"


class UnauthorizedError(Error):
    """The token is missing or unknown."""

    code = "unauthorized"


class ForbiddenError(Error):
    """The token may not do this."""

    code = "forbidden"


class NotFoundError(Error, LookupError):
    """Nothing has that name."""

    code = "not_found"


class ConflictError(Error):
    """The request disagrees with what exists: another definition, another epoch, or too small a queue."""

    code = "conflict"


class AbortedError(Error):
    """A check or a compare-and-swap failed, and the run was undone."""

    code = "aborted"


class AlreadyAppliedError(Error):
    """A retried request had taken effect, and the server no longer has its reply."""

    code = "already_applied"


class TooLargeError(Error):
    """A request or its reply is above one of the server's limits."""

    code = "too_large"


class NotReadyError(Error):
    """The timeout passed before the request could go ahead."""

    code = "not_ready"


class OutOfSpaceError(Error):
    """The server lacks the memory or the disk space."""

    code = "out_of_space"


class InternalError(Error):
    """The server failed."""

    code = "internal"


class UnavailableError(Error):
    """The server could not be reached, or would not serve, for as long as the client retries."""

    code = "unavailable"


class ShardWarning(RuntimeWarning):
    """One of several servers is down, and the call went on without it."""


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}
_GATEWAY_STATUSES = (502, 503, 504)


def from_reply(status: int, body: bytes) -> Error:
    """Returns the exception for a refusal, which may come from a proxy and not be problem+json."""
    try:
        problem = json.loads(body)
        return _BY_CODE.get(problem["code"], Error)(problem["detail"])
    except (ValueError, KeyError, TypeError):
        kind = UnavailableError if status in _GATEWAY_STATUSES else Error
        return kind(f"HTTP status {status}: {body[:200]!r}")
