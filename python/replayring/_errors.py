"""One exception class for each of the server's error codes, and the package's logger."""

import logging
from typing import Any, ClassVar

logger = logging.getLogger("replayring")


class Error(Exception):
    """The base of every error that replayring reports."""

    code: ClassVar[str] = ""

    def __init_subclass__(cls, code: str = "") -> None:
        cls.code = code or cls.code


class MalformedError(Error, ValueError, code="malformed"):
    """A body could not be parsed."""


class InvalidError(Error, ValueError, code="invalid"):
    """A value, a parameter or a definition is wrong. Nothing was changed."""


class UnauthorizedError(Error, code="unauthorized"):
    """The token is missing or unknown."""


class ForbiddenError(Error, code="forbidden"):
    """The token may not do this."""


class NotFoundError(Error, LookupError, code="not_found"):
    """Nothing has that name."""


class ConflictError(Error, code="conflict"):
    """The request disagrees with what exists: another definition, another epoch, or too small a queue."""


class NoSessionError(ConflictError):
    """The wanted `transport` cannot be had. Unlike other conflicts, it says nothing about the table."""


class AbortedError(Error, code="aborted"):
    """A check or a compare-and-swap failed, and the run was undone."""


class AlreadyAppliedError(Error, code="already_applied"):
    """A retried request had taken effect, and the server no longer has its reply."""


class TooLargeError(Error, code="too_large"):
    """A request or its reply is above one of the server's limits."""


class NotReadyError(Error, code="not_ready"):
    """The timeout passed before the request could go ahead."""


class OutOfSpaceError(Error, code="out_of_space"):
    """The server lacks the memory or the disk space."""


class InternalError(Error, code="internal"):
    """The server failed."""


class UnavailableError(Error, code="unavailable"):
    """The server could not be reached, or would not serve, for as long as the client retries."""

    _is_in_doubt = False  # a change may have been applied


class StrandedError(UnavailableError):
    """A change is in doubt on a shard that has been left out. Only that shard can settle it."""


class PartlyAppliedError(Error, code="partly_applied"):
    """Some shards have applied their part of a call, and another has not. Its cause says why."""

    ids: Any = None  # of an append: each row's id, or -1 where its shard did not acknowledge it


class ShardWarning(RuntimeWarning):
    """One of several servers is down, and the call went on without it."""


class LeaseWarning(RuntimeWarning):
    """Some rows of a consumer's batch were not finished, as their leases had ended or they lacked values."""


BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}
