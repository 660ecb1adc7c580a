"""Two system calls of Linux that sessions need in a form which Python does not offer."""

import ctypes
import mmap
import os
from collections.abc import Callable
from functools import cache
from typing import Any

_MAP_FIXED = 0x10


@cache
def _functions() -> tuple[Any, Any]:
    """Returns mmap and read. The second has no declared arguments, which would slow it."""
    pointer, number = ctypes.c_void_p, ctypes.c_int
    mmap_type = ctypes.CFUNCTYPE(
        pointer, pointer, ctypes.c_size_t, number, number, number, ctypes.c_long, use_errno=True
    )
    library = ctypes.CDLL(None)
    return mmap_type(("mmap", library)), library.read


def map_file(descriptor: int, size: int) -> mmap.mmap:
    """Maps a file over an anonymous mapping, since `mmap.mmap` would keep a descriptor open for it."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    # Touch the pages now, so that they are charged to this process: they may outlive the session.
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | _MAP_FIXED
    if _functions()[0](address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def reader(size: int) -> Callable[[int], bytes]:
    """Returns a function that reads a descriptor once, and gives no bytes if that fails.

    Python would start again after each signal, and so would the socket's timeout.
    """
    read, buffer, room = _functions()[1], ctypes.create_string_buffer(size), ctypes.c_size_t(size)
    return lambda descriptor: buffer[:count] if (count := read(descriptor, buffer, room)) > 0 else b""  # type: ignore[return-value]
