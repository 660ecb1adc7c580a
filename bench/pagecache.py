"""Takes one process's files out of the page cache, and leaves all other files there."""

import ctypes
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .data import require

MADV_PAGEOUT, SYS_PROCESS_MADVISE = 21, 440
MOST_ADVISED = 1 << 30  # bytes in one call
MOST_TRIES, MOST_LEFT = 100, 0.001

_libc = ctypes.CDLL(None, use_errno=True)


def advise(pid: int, folder: str, advice: int) -> None:
    """Calls madvise on all that a process has mapped from a folder. For another process that takes root."""
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if f" {folder}/" in line:
            low, high = (int(bound, 16) for bound in line.split()[0].split("-"))
            for start in range(low, high, MOST_ADVISED):
                _advise(pid, start, min(MOST_ADVISED, high - start), advice)


def _advise(pid: int, start: int, size: int, advice: int) -> None:
    if pid == os.getpid():
        status = _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
    else:
        process, ranges = os.pidfd_open(pid), (ctypes.c_size_t * 2)(start, size)
        status = _libc.syscall(SYS_PROCESS_MADVISE, process, ranges, ctypes.c_size_t(1), advice, 0)
        os.close(process)
    require(status >= 0, f"cannot advise process {pid}: {os.strerror(ctypes.get_errno())}")


def evict(pid: int, folder: str) -> None:
    """Writes out and drops the pages of a process's files in a folder, and checks that they have gone."""
    files = [os.open(path, os.O_RDWR) for path in _files(pid, folder)]
    try:
        for file in files:
            os.fdatasync(file)
        for _ in range(MOST_TRIES):  # batches that are being prefetched bring pages back
            advise(pid, folder, MADV_PAGEOUT)  # the pages that it has mapped, which fadvise would leave
            for file in files:
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
            time.sleep(0.02)
            pages = b"".join(map(_cached, files))
            if pages and pages.count(1) <= MOST_LEFT * len(pages):
                return
        raise RuntimeError("the files stay in the page cache")
    finally:
        for file in files:
            os.close(file)


def _files(pid: int, folder: str) -> Iterator[Path]:
    yield from (path for path in Path(folder).rglob("*") if path.is_file())
    for link in list(Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):
            if (target := os.readlink(link)).startswith(f"{folder}/") and target.endswith("(deleted)"):
                yield link


def _cached(file: int) -> bytes:
    """Returns a byte for each page of a file, which is 1 if the page is cached."""
    with mmap.mmap(file, 0) as mapped:
        pages = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        require(_libc.mincore(ctypes.c_void_p(start), ctypes.c_size_t(len(mapped)), pages) == 0, "no mincore")
        return pages.raw
