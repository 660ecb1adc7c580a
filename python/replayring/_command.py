"""Finds the server's binary, and runs it as the `replayring` command."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from ._errors import Error, InvalidError

_FILE_NAME = "replayring.exe" if sys.platform == "win32" else "replayring"


def find_binary() -> str:
    """Returns REPLAYRING_BIN, or else the wheel's binary, or else the one that a checkout has built."""
    if chosen := os.environ.get("REPLAYRING_BIN"):
        if not os.path.isfile(chosen):
            raise Error(f"REPLAYRING_BIN is {chosen!r}, which is not a file")
        return os.path.abspath(chosen)
    package = Path(__file__).resolve().parent
    checkout = package.parent.parent
    for home in [package, checkout] if (checkout / "go.mod").is_file() else [package]:
        if (home / "bin" / _FILE_NAME).is_file():
            return str(home / "bin" / _FILE_NAME)
    raise Error(
        "this installation of replayring has no server: install a wheel that has one, "
        "run `make` in the checkout of an editable one, or set REPLAYRING_BIN"
    )


def bare_environment() -> dict[str, str]:
    """Returns the environment without the variables that the binary would take for flags."""
    return {name: value for name, value in os.environ.items() if not name.startswith("REPLAYRING_")}


def spell_flags(flags: dict[str, Any]) -> list[str]:
    """Turns keywords into flags. None is left out, and a list repeats its flag."""
    words = []
    for name, given in flags.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, bool):
                value = str(value).lower()
            elif isinstance(value, os.PathLike):
                value = os.fspath(value)
            elif isinstance(value, dict):
                raise InvalidError(f"{name} is a dict, want what --{name} takes: a path, text or a number")
            if value is not None:
                words.append(f"--{name.replace('_', '-')}={value}")
    return words


def main() -> None:
    try:
        command = [find_binary(), *sys.argv[1:]]
        os.environ.pop("REPLAYRING_BIN", None)  # it may name this script, which would then loop for ever
        os.environ.setdefault("REPLAYRING_PYTHON", sys.executable)  # for the formats that only Python knows
        if sys.platform == "win32":  # it has no exec, and gives Ctrl-C to both processes
            signal.signal(signal.SIGINT, lambda *_: None)
            sys.exit(subprocess.call(command))
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which exec would pass on
        os.execv(command[0], command)
    except (Error, OSError) as error:
        sys.exit(f"replayring: error: {error}")
