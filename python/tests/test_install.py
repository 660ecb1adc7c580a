"""Installs the working tree each way into a clean environment, and uses it outside the checkout."""

import json
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from commands import result

import replayring

pytestmark = pytest.mark.timeout(1200)

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/guide/install.md").read_text()
EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0]
USE = f"""{EXAMPLE}
import subprocess, sys
assert replayring.__file__.startswith(sys.prefix)
with replayring.serve() as client:
    client.create_table("t", capacity=9, like={{"x": 1}}).append({{"x": 7}})
    server = ["--url", client.url, "--token", client.token]
    subprocess.run([sys.prefix + "/bin/replayring", "sample", "t", "-n2", "--json", *server], check=True)
"""
ON_A_DEVICE = """
import sys, replayring
try:
    with replayring.serve(device=sys.argv[1]) as client:
        table = client.create_table("t", capacity=9, like={"x": 1})
        table.append({"x": 7})
        print(table.info()["device"], table.sample(2)["x"].tolist())
except replayring.Error as error:
    print(error)
"""


def call(*command, cwd=ROOT, **variables):
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("REPLAYRING_", "PYTHON", "MAKE", "GIT_"))
    }
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout


def install(source, home):
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python"]
    flags = call("go", "env", "GOFLAGS").strip()
    if str(source).startswith("git+"):  # Go compiles this module again in a clone: soonest without optimising
        flags += " '-gcflags=./...=-N -l -dwarf=false'"
    call(*pip, "install", "--quiet", "--no-compile", source, GOFLAGS=flags)


def from_the_folder(folder):
    return "."


def from_git(folder):
    git = ["git", f"--git-dir={folder}/repository.git", f"--work-tree={ROOT}"]
    call("git", "init", "--quiet", "--bare", folder / "repository.git")
    call(*git, "add", "--all")
    call(
        *git,
        "-c",
        "user.name=test",
        "-c",
        "user.email=",
        "commit",
        "--quiet",
        "--no-gpg-sign",
        "--message=all",
    )
    return f"git+file://{folder}/repository.git"


def make_wheel(folder, **variables):
    call("make", "wheel", f"WHEEL_DIR={folder}", **variables)
    (wheel,) = folder.glob(f"replayring-{replayring.__version__}-py3-none-*.whl")
    return wheel


def check_use(home, **variables):
    printed = call(home / "bin" / "python", "-uc", USE, cwd=home, PATH="", **variables).splitlines()
    assert printed[0] == "(32, 4)"
    assert json.loads(printed[1])["x"] == [7, 7]


def version(home):
    return json.loads(call(home / "bin" / "replayring", "version", "--json", cwd=home))


@pytest.mark.parametrize("source", [from_the_folder, from_git])
def test_an_installation_serves_appends_and_samples(source, tmp_path):
    home = tmp_path / "environment"
    install(source(tmp_path), home)
    check_use(home)
    assert version(home)["build"] == result("version")["build"]  # as from `make`


def test_a_wheel_without_gpu_support_serves_and_says_why(tmp_path):
    wheel, home = make_wheel(tmp_path, REPLAYRING_BUILD="cpu"), tmp_path / "environment"
    assert ("musllinux" in wheel.name) == (sys.platform == "linux")
    install(wheel, home)
    check_use(home)
    assert "REPLAYRING_BUILD=cpu" in version(home)["no_gpu"]


def test_a_wheel_is_built_for_the_system_that_goos_names(tmp_path):
    """A system that Go refuses shows that, where a real one would compile every dependency again."""
    command = ["make", "wheel", f"WHEEL_DIR={tmp_path}", "GOOS=darwin", "GOARCH=mips"]
    printed = call("sh", "-c", '! "$@" 2>&1', "sh", *command)
    assert "GPUs are supported only on Linux on x86-64" in printed
    assert "unsupported GOOS/GOARCH pair darwin/mips" in printed


@pytest.mark.device
@pytest.mark.cudasim
def test_the_wheel_serves_with_no_driver_and_on_a_gpu(tmp_path):
    wheel, home = make_wheel(tmp_path), tmp_path / "environment"
    install(wheel, home)

    assert wheel.name.endswith("-manylinux2014_x86_64.whl")
    (binary,) = home.glob("lib/*/site-packages/replayring/bin/replayring")
    needs = call("objdump", "--private-headers", binary)
    assert set(re.findall(r"NEEDED +(\w+)", needs)) <= {"libc", "libdl", "libpthread", "libresolv"}
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs))) <= 17

    (tmp_path / "libcuda.so.1").touch()  # it cannot be loaded, and hides any driver that this machine has
    no_driver = {"LD_LIBRARY_PATH": str(tmp_path)}
    check_use(home, **no_driver)
    command = str(home / "bin" / "replayring")
    assert "cuda build" in call(command, "version", REPLAYRING_BIN=command)  # it may name itself
    python = [home / "bin" / "python", "-c", ON_A_DEVICE]
    assert call(*python, "auto", cwd=home, **no_driver) == "cpu [7, 7]\n"
    assert "no NVIDIA driver" in call(*python, "cuda", cwd=home, **no_driver)
    assert call(*python, "cuda", cwd=home) == "cuda:0 [7, 7]\n"


@pytest.mark.device
@pytest.mark.cudasim
def test_the_device_tests_have_a_server_on_the_gpu(client):
    assert client.create_table("t", capacity=1, like={"x": 1}).info()["device"] == "cuda:0"
