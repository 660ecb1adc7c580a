"""Times batches and appends in JAX and in CuPy, each against a ring in that framework's own arrays."""

from functools import partial
from typing import Any

import numpy as np
from appending import checked_append
from baselines import Ring
from frameworks import load_cupy, load_jax
from numpy.testing import assert_array_equal
from setting import Setting
from sharing import on_host
from timing import Side, Timer
from workload import Rows, control_rows, served_workload

_OURS = "table on the GPU"


def time_jax(setting: Setting) -> None:
    jax = load_jax(setting)
    from replayring.jax import to_jax

    with served_workload(setting) as (server, work):
        table, rows = work.table(server), control_rows(work.envs, seed=1)
        state = {"ring": jax.tree.map(jax.numpy.array, work.rows), "key": jax.random.key(0), "next": 0}
        timer = Timer(setting, lambda: jax.block_until_ready(state))

        @partial(jax.jit, static_argnums=2)
        def draw(ring: Rows, key: Any, n: int) -> tuple[Rows, Any]:
            key, used = jax.random.split(key)
            picked = jax.random.randint(used, (n,), 0, work.size)
            return {name: x.at[picked].get(mode="promise_in_bounds") for name, x in ring.items()}, key

        @partial(jax.jit, donate_argnums=0)
        def write(ring: Rows, at: Any, rows: Rows) -> tuple[Rows, Any]:
            ring = jax.tree.map(lambda x, new: jax.lax.dynamic_update_slice_in_dim(x, new, at, 0), ring, rows)
            return ring, (at + work.envs) % work.size

        def plain_draw(n: int) -> None:
            state["batch"], state["key"] = draw(state["ring"], state["key"], n)

        def our_draw(batches: Any) -> None:
            state["batch"] = to_jax(next(batches))

        def plain_append(arrays: Rows) -> None:
            state["ring"], state["next"] = write(state["ring"], state["next"], arrays)

        for n in (256, 32_768):
            with work.batches(table, setting.size(n, 8)) as batches:
                batch = next(batches)
                assert_array_equal(to_jax(batch)["obs"], work.rows["obs"][on_host(batch.ids)])
                del batch
                plain = Side("jitted indexing", partial(plain_draw, setting.size(n, 8)))
                ours = Side(_OURS, partial(our_draw, batches), server.pid)
                timer.compare(f"uniform, {n:,} control rows", [plain, ours])
        arrays = jax.device_put(rows)
        ours = Side(_OURS, checked_append(table, arrays, rows), server.pid)
        plain = Side("jitted update in place", partial(plain_append, arrays))
        timer.compare("append of 4,096 rows", [plain, ours])


def time_cupy(setting: Setting) -> None:
    cupy = load_cupy(setting)
    with served_workload(setting) as (server, work):
        table, rows = work.table(server), control_rows(work.envs, seed=1)
        ring, arrays = ({name: cupy.array(x) for name, x in part.items()} for part in (work.rows, rows))
        timer, random = Timer(setting, cupy.cuda.get_current_stream().synchronize), cupy.random.default_rng(0)

        def plain_draw(n: int) -> Rows:
            picked = random.integers(0, work.size, n, dtype=np.int64)
            return {name: x.take(picked, axis=0) for name, x in ring.items()}

        def our_draw(batches: Any) -> Rows:
            return {name: cupy.from_dlpack(x) for name, x in next(batches).items()}

        for n in (256, 32_768):
            with work.batches(table, setting.size(n, 8)) as batches:
                found = {name: cupy.asnumpy(x).copy() for name, x in our_draw(batches).items()}
                assert_array_equal(found["obs"], work.rows["obs"][found["_id"]])
                plain = Side("CuPy take", partial(plain_draw, setting.size(n, 8)))
                ours = Side(_OURS, partial(our_draw, batches), server.pid)
                timer.compare(f"uniform, {n:,} control rows", [plain, ours])
        ours = Side(_OURS, checked_append(table, arrays, rows), server.pid)
        timer.compare("append of 4,096 rows", [Side("CuPy slices", partial(Ring(ring).append, arrays)), ours])
