"""A system call of Linux that shared memory needs in a form which Python does not offer."""

import ctypes
import mmap
import os
from functools import cache
from typing import Any

_MAP_FIXED = 0x10


@cache
def _mmap() -> Any:
    pointer, number = ctypes.c_void_p, ctypes.c_int
    mmap_type = ctypes.CFUNCTYPE(
        pointer, pointer, ctypes.c_size_t, number, number, number, ctypes.c_long, use_errno=True
    )
    return mmap_type(("mmap", ctypes.CDLL(None)))


def map_file(descriptor: int, size: int) -> mmap.mmap:
    """Maps a file over an anonymous mapping, since `mmap.mmap` would keep a descriptor open for it."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    # Touch the pages now, so that they are charged to this process: they may outlive the session.
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | _MAP_FIXED
    if _mmap()(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory
