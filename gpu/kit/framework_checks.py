"""Checks of what is particular to real torch, JAX and CuPy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import inputs
import numpy as np
from frameworks import load_cupy, load_jax, load_torch
from numpy.testing import assert_array_equal, assert_equal
from server import serve
from setting import Setting
from sharing import gpu_batches, numbered_table, on_gpu, on_host, rows_of, seeded_ids

import replayring

_AHEAD_STEPS = 60


@contextmanager
def _input_client(setting: Setting) -> Iterator[replayring.Client]:
    with serve(setting, *setting.size(inputs.SERVER_FLAGS, [])) as server:
        yield server.client


def appends_from(setting: Setting, framework: str, check: Callable[..., None]) -> None:
    """Runs one of `inputs.CHECKS` on that framework's arrays."""
    loaders: dict[str, Callable[[], inputs.Put]] = {
        "torch": lambda: partial(on_gpu, load_torch(setting)),
        "jax": lambda: load_jax(setting).numpy.asarray,
        "cupy": lambda: load_cupy(setting).asarray,
    }
    put = loaders[framework]()
    with _input_client(setting) as client:
        check(client, put)


def _slow_jax_work(setting: Setting, jax: Any) -> Callable[[Any], Any]:
    """Returns a function that queues some milliseconds of work, and then a copy of its argument."""
    width = setting.size(4096, 64)
    matrix = jax.random.normal(jax.random.key(0), (width, width)) / width**0.5

    @jax.jit
    def churn(matrix: Any) -> Any:
        product = matrix
        for _ in range(16):
            product = jax.numpy.tanh(product @ matrix)
        return product.max()

    copy = jax.jit(lambda x, largest: x + (largest > 2))  # XLA cannot tell that this adds nothing
    return lambda x: copy(x, churn(matrix))


def jax_rows_are_waited_for(setting: Setting) -> None:
    jax = load_jax(setting)
    with _input_client(setting) as client:
        inputs.late_rows_are_waited_for(client, jax.numpy.asarray, _slow_jax_work(setting, jax))


def cupy_rows_are_waited_for(setting: Setting) -> None:
    """The rows are made on a stream that the default one does not wait for."""
    cupy = load_cupy(setting)
    with _input_client(setting) as client, cupy.cuda.Stream(non_blocking=True):
        ballast = cupy.zeros(setting.size(1 << 26, 8), np.float32)

        def delayed(x: Any) -> Any:
            for _ in range(200):
                cupy.add(ballast, 1, out=ballast)
            return x + (ballast[:1] < 0)

        inputs.late_rows_are_waited_for(client, cupy.asarray, delayed)


def a_jax_trainer_may_run_ahead(setting: Setting) -> None:
    """Also tries a bare `from_dlpack`, to show whether this GPU would have exposed a refilled slot."""
    jax, _ = load_jax(setting), load_torch(setting)
    from replayring.jax import to_jax

    delayed = _slow_jax_work(setting, jax)
    delayed(jax.numpy.asarray(rows_of(np.arange(8)))).block_until_ready()  # compiles

    def train(table: replayring.Table, convert: Callable[[Any], Any]) -> tuple[int, int]:
        """Returns the number of wrong batches, and the most steps that were queued at once."""
        seen, ahead = [], 0
        with gpu_batches(table, 8, seed=0) as batches:
            for batch in islice(batches, _AHEAD_STEPS):
                seen.append(delayed(convert(batch)))
                ahead = max(ahead, sum(not x.is_ready() for x in seen))
            jax.block_until_ready(seen)
        assert_equal(seen[0].devices(), {jax.devices()[0]})
        pairs = zip(seen, seeded_ids(table, 8, _AHEAD_STEPS), strict=True)
        return sum(not np.array_equal(x, rows_of(ids)) for x, ids in pairs), ahead

    with serve(setting) as server:
        table = numbered_table(server.client, "ahead")
        wrong, ahead = train(table, lambda batch: to_jax(batch)["x"])
        print(f"- `to_jax`: {wrong} of {_AHEAD_STEPS} batches were wrong, with up to {ahead} steps queued")
        assert_equal(wrong, 0)
        if setting.is_real and ahead == 0:
            raise AssertionError("the trainer never ran ahead, so nothing was checked")
        wrong, ahead = train(table, lambda batch: jax.dlpack.from_dlpack(batch["x"]))
        print(f"- a bare `from_dlpack`, which is unsafe: {wrong} were wrong, with up to {ahead} steps queued")


def a_batch_outlives_its_server(setting: Setting) -> None:
    """Its rows went in as a strided tensor that needs a gradient."""
    torch = load_torch(setting)
    strided = torch.arange(24.0, device=setting.array_device, requires_grad=True).reshape(4, 6).T
    with serve(setting) as server:
        table = server.client.create_table("strided", capacity=6, fields={"x": ("float32", 4)})
        table.append({"x": strided})
        with gpu_batches(table, 8) as batches:
            last = next(batches)
    assert_array_equal(on_host(last["x"]), on_host(strided)[on_host(last.ids)])
