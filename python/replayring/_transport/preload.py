"""Imports what NumPy and the standard library would import in the middle of a call.

A fork during another thread's import leaves the child waiting for ever, and an import can swallow a Ctrl-C.
"""

import encodings.idna  # noqa: F401 (for connecting)

import numpy.ma  # for np.unique
import numpy.random  # noqa: F401
