"""bfloat16, which NumPy lacks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def widen(bits: NDArray[Any]) -> NDArray[np.float32]:
    """Returns the float32 values of bfloat16 that is held as uint16."""
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)
