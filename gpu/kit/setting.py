"""What the steps of one run have in common."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TypeVar

HERE = Path(__file__).resolve().parent

T = TypeVar("T")


class Mode(Enum):
    """Each value is the report's title."""

    GPU = "GPU report"
    SIMULATED = "SIMULATED: the driver was the simulated one, and this says nothing of a GPU"
    REHEARSAL = "REHEARSAL: everything ran on the CPU, and this says nothing of a GPU"


@dataclass(frozen=True)
class Setting:
    mode: Mode
    wrapper: tuple[str, ...] = ()  # goes before the command line of the server and of the Go tests

    @property
    def is_real(self) -> bool:
        return self.mode is Mode.GPU

    @property
    def table_device(self) -> str:
        return "cpu" if self.mode is Mode.REHEARSAL else "cuda"

    @property
    def array_device(self) -> str:
        """Where the frameworks keep their arrays. They cannot use the simulated driver."""
        return "cuda" if self.is_real else "cpu"

    def size(self, real: T, tiny: T) -> T:
        return real if self.is_real else tiny
