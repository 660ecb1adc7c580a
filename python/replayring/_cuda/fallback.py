"""The warning that the rows of a table on a GPU go through host memory."""

from typing import Any

from .._errors import logger
from .arrays import is_on_gpu

NOT_LOCAL = "this client shares no memory with the server"
SHARDED = "the table is spread over several servers"


class FallbackWarning:
    """Logs once why tensors that could have stayed on the GPU do not."""

    def __init__(self, what: str) -> None:
        self._what, self._warned = what, False

    def warn(self, why: object) -> None:
        if not self._warned:
            self._warned = True
            # As text, since a log record would keep an exception alive, and the slots in its traceback.
            logger.warning("%s go through host memory, which is slower: %s", self._what, str(why))

    def warn_if_on_gpu(self, value: Any, why: str) -> None:
        if not self._warned and is_on_gpu(value):
            self.warn(why)
