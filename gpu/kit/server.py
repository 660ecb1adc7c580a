"""Runs the kit's server for one step."""

import json
import logging
import os
import signal
import subprocess
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import NamedTuple

import processes
from setting import HERE, Setting

import replayring

BINARY = HERE / "bin" / "replayring"


class Server(NamedTuple):
    client: replayring.Client
    url: str
    pid: int


@contextmanager
def no_detours() -> Iterator[None]:
    """Fails if the client warns of anything, as it does when tensors go through host memory."""
    warnings = BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("replayring").addHandler(warnings)
    try:
        yield
    finally:
        logging.getLogger("replayring").removeHandler(warnings)
        if warnings.buffer:
            raise AssertionError(f"the client warned: {[record.getMessage() for record in warnings.buffer]}")


@contextmanager
def serve(setting: Setting, *flags: str) -> Iterator[Server]:
    """Serves on loopback, and insists on no detours and a clean exit. The log goes into the step's folder."""
    command = [*setting.wrapper, str(BINARY), "serve", "--listen=127.0.0.1:0", "--log-format=json"]
    if not any(flag.startswith("--device") for flag in flags):
        command.append(f"--device={setting.table_device}")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("REPLAYRING_")}
    with tempfile.NamedTemporaryFile(prefix="server-", suffix=".log", dir=".", delete=False) as log:
        process = subprocess.Popen([*command, *flags], env=environment, stdout=log, stderr=log)
    url = _wait_for_url(process, Path(log.name))
    pid = _find_server(process.pid)
    try:
        with no_detours(), replayring.connect(url, retry=0) as client:
            yield Server(client, url, pid)
    except Exception:
        traceback.print_exc(limit=-3)  # now, in case the server hangs
        raise
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
        if process.wait():
            raise RuntimeError(f"the server ended with status {process.returncode}")


def _wait_for_url(process: "subprocess.Popen[bytes]", log: Path) -> str:
    while process.poll() is None:
        lines = log.read_text(errors="replace").split("\n")[:-1]
        if any('"msg":"ready"' in line for line in lines):
            return next(str(json.loads(line)["url"]) for line in lines if '"msg":"serving"' in line)
        time.sleep(0.005)
    raise RuntimeError(f"the server did not start: status {process.returncode}")


def _find_server(launched: int) -> int:
    """A wrapper runs the server as its descendant, and must not get the server's signal."""
    family = [launched, *processes.descendants(launched)]
    return next(pid for pid in family if os.path.realpath(f"/proc/{pid}/exe") == os.path.realpath(BINARY))
