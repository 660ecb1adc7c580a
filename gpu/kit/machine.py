"""Describes the machine, and finds out whether the server and torch can start on it."""

import ctypes
import multiprocessing
import os
import platform
import shutil
import subprocess
import time
from importlib import metadata

from frameworks import load_torch
from numpy.testing import assert_equal
from server import serve
from setting import Mode, Setting

import replayring

_LIBRARIES = ("numpy", "torch", "jax", "cupy")
_SMI_FIELDS = "name,driver_version,compute_cap,compute_mode,mig.mode.current,memory.total,memory.used"


def is_simulated() -> bool:
    """Loads the driver but does not start it, so this process may still fork."""
    try:
        return hasattr(ctypes.CDLL("libcuda.so.1"), "cudasim_fail")
    except OSError:
        return False


def describe(setting: Setting) -> None:
    print(f"- {platform.platform()}; {len(os.sched_getaffinity(0))} CPUs; Python {platform.python_version()}")
    versions = {f"{found.name} {found.version}" for found in metadata.distributions()}
    libraries = sorted(version for version in versions if version.lower().startswith(_LIBRARIES))
    print(f"- replayring {replayring.__version__}, {', '.join(libraries)}")
    if setting.mode is not Mode.REHEARSAL:
        print(f"- {_ask_driver()}")
    if shutil.which("nvidia-smi"):
        print("\n```")
        subprocess.run(["nvidia-smi", f"--query-gpu={_SMI_FIELDS}", "--format=csv"], check=False)
        print("```")


def _ask_driver() -> str:
    driver = ctypes.CDLL("libcuda.so.1")
    device, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    )
    if status:
        raise RuntimeError(f"the NVIDIA driver has no GPU to offer: CUDA error {status}")
    major, minor = divmod(version.value // 10, 100)
    return f"{name.value.decode()}, with a driver for CUDA {major}.{minor}"


def server_starts(setting: Setting) -> None:
    """Opening a GPU compiles the kernels and checks them against the host. `auto` must take it too."""
    on_host = setting.mode is Mode.REHEARSAL
    for device in ["cpu"] if on_host else ["cuda", "auto"]:
        began = time.monotonic()
        with serve(setting, f"--device={device}") as server:
            if setting.is_real:
                print(f"- `--device {device}` was ready in {time.monotonic() - began:.2f} s")
            table = server.client.create_table("t", capacity=1, fields={"x": "int8"})
            assert_equal(table.info()["device"], "cpu" if on_host else "cuda:0")


def torch_starts(setting: Setting) -> None:
    """Uses the GPU in a fork that was made after the import.

    If that works, the runner imports torch once for all later steps. Otherwise each imports its own.
    """
    torch = load_torch(setting)

    def multiply() -> None:
        ones = torch.ones(64, 64, device=setting.array_device)
        assert_equal((ones @ ones).sum().item(), 64**3)

    print(f"torch {torch.__version__}, built for CUDA {torch.version.cuda}")
    child = multiprocessing.get_context("fork").Process(target=multiply)
    child.start()
    child.join()
    assert_equal(child.exitcode, 0)
