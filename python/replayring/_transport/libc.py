"""Two system calls of Linux that sessions need in a form which Python does not offer."""

import ctypes
import mmap
import os
from collections.abc import Callable
from functools import cache

_MAP_FIXED = 0x10


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def map_file(descriptor: int, size: int) -> mmap.mmap:
    """Maps a file over an anonymous mapping, since `mmap.mmap` would keep a descriptor open for it."""
    memory, call = mmap.mmap(-1, size, mmap.MAP_PRIVATE), _library().mmap
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    call.restype = ctypes.c_void_p
    call.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    # Touch the pages now, so that they are charged to this process: they may outlive the session.
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE | _MAP_FIXED
    if call(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def reader(size: int) -> Callable[[int], bytes]:
    """Returns a function that reads a descriptor once, and gives no bytes if that fails.

    Python would start again after each signal, and so would the socket's timeout.
    """
    read, buffer, room = ctypes.CDLL(None).read, ctypes.create_string_buffer(size), ctypes.c_size_t(size)
    return lambda descriptor: buffer[:count] if (count := read(descriptor, buffer, room)) > 0 else b""  # type: ignore[return-value]
