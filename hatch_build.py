"""Puts the server into the wheel, unless REPLAYRING_BUILD is none. internal/recipe builds it.

`make wheel` sets REPLAYRING_PORTABLE, for a wheel that suits other machines too.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# A portable server with GPU support needs glibc 2.17.
GPU_TAG = "manylinux2014_x86_64"
# Without cgo the server needs no C library, so one Linux wheel suits them all. Go 1.26 needs macOS 12.
PURE_GO_TAGS = {
    ("linux", "amd64"): "manylinux2014_x86_64.musllinux_1_1_x86_64",
    ("linux", "arm64"): "manylinux2014_aarch64.musllinux_1_1_aarch64",
    ("darwin", "amd64"): "macosx_12_0_x86_64",
    ("darwin", "arm64"): "macosx_12_0_arm64",
    ("windows", "amd64"): "win_amd64",
    ("windows", "arm64"): "win_arm64",
}
THIS_PLATFORM = sysconfig.get_platform().replace("-", "_").replace(".", "_")
CHOSEN_BUILD = os.environ.get("REPLAYRING_BUILD", "").strip().lower()
PORTABLE = bool(os.environ.get("REPLAYRING_PORTABLE"))


class ServerHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        may_fetch = not CHOSEN_BUILD and (PORTABLE or THIS_PLATFORM == "linux_x86_64")
        return ["pip"] if may_fetch else []  # the recipe fetches the CUDA header with it

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" or CHOSEN_BUILD == "none":  # an editable install uses the checkout's bin/
            return
        if not shutil.which("go"):
            sys.exit(
                "replayring's server is written in Go, and there is no `go` on the PATH. Install Go 1.26 or "
                "later (https://go.dev/dl/), or set REPLAYRING_BUILD=none for the Python client alone."
            )
        self.scratch = tempfile.TemporaryDirectory()  # removed with the hook, once the wheel is written
        binary = str(Path(self.scratch.name, "replayring"))
        # These flags touch only the link, so the packages come from the cache of a plain `make`.
        flags = ["-buildvcs=false", "-ldflags=-s -w"]
        target = [f"-{name.lower()}={os.environ.get(name, '')}" for name in ("GOOS", "GOARCH")]
        self.run("go", "tool", "recipe", *target, f"-portable={PORTABLE}", "server", binary, *flags)
        platform = self.platform_of(binary)
        inside = "replayring/bin/replayring" + (".exe" if platform.startswith("win") else "")
        build_data["force_include"][binary] = inside
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def platform_of(self, binary: str) -> str:
        """Returns the wheel's tag, from the settings that Go has recorded in the binary."""
        lines = self.run("go", "version", "-m", binary).splitlines()
        built = dict(line.split("\t")[2].split("=", 1) for line in lines if line.startswith("\tbuild\t"))
        system, machine = built["GOOS"], built["GOARCH"]
        if built["CGO_ENABLED"] == "1" and PORTABLE:
            return GPU_TAG
        if built["CGO_ENABLED"] == "0" and (system, machine) in PURE_GO_TAGS:
            return PURE_GO_TAGS[system, machine]
        if [system, machine] != self.run("go", "env", "GOHOSTOS", "GOHOSTARCH").split():
            sys.exit(f"there is no wheel for {system}/{machine} from another machine; build it there")
        return THIS_PLATFORM

    def run(self, *command: str) -> str:
        # With GOOS and GOARCH cleared, Go builds the recipe for this machine. Flags give it the target.
        environment = os.environ | {"PYTHON": sys.executable, "GOOS": "", "GOARCH": ""}
        done = subprocess.run(command, cwd=self.root, env=environment, stdout=subprocess.PIPE)
        if done.returncode:
            sys.exit(f"cannot build replayring's server: `{' '.join(command)}` failed, as shown above")
        return done.stdout.decode(errors="replace")
