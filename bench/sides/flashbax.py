"""Flashbax: each call is one jitted function, with the state donated so that it changes in place."""

from itertools import cycle
from typing import Any

import flashbax
import jax
import jax.numpy as jnp

from ..data import ALPHA, BETA, ENVIRONMENTS, EPISODE, WINDOW, Columns, actor_steps
from .base import Side, Ways, random_priorities

# For calls this short, handing each to another thread costs a third of the time.
jax.config.update("jax_cpu_enable_async_dispatch", False)


class Buffer(Side):
    package = "flashbax"

    def _functions(self, n: int, batched: bool = True) -> Any:
        rows = self.capacity
        if self.kind == "sequence":
            return flashbax.make_trajectory_buffer(1, n, WINDOW, 1, WINDOW, max_length_time_axis=rows)
        if self.prioritized:
            return flashbax.make_prioritised_item_buffer(
                rows, n, n, add_batches=True, priority_exponent=ALPHA
            )
        return flashbax.make_item_buffer(rows, n, n, add_batches=batched)

    def fill(self) -> None:
        functions = self._functions(1)
        self.key = jax.random.PRNGKey(0)
        self.state = functions.init(jax.device_put(self.rows.example))
        add = jax.jit(functions.add, donate_argnums=0)
        for chunk in self.rows.chunks(self.capacity):
            if self.kind == "sequence":
                chunk = {name: column[None] for name, column in chunk.items()}
            self.state = add(self.state, chunk)
        if self.prioritized:
            everything, priorities = jnp.arange(self.capacity), random_priorities(self.capacity)
            self.state = jax.jit(functions.set_priorities)(self.state, everything, priorities)
        self.flush()

    def size(self) -> int:
        return self.capacity if self.state.is_full else int(self.state.current_index)

    def sample(self, n: int) -> Ways:
        functions, priorities = self._functions(n), self.priorities[:n]

        def draw_batch(state: Any, key: Any) -> Any:
            key, used = jax.random.split(key)
            drawn = functions.sample(state, used)
            if not self.prioritized:
                return key, drawn.experience
            weights = drawn.probabilities**-BETA
            return key, drawn.experience, drawn.indices, weights / weights.max()

        draw = jax.jit(draw_batch)

        def uniform() -> Any:
            self.key, batch = draw(self.state, self.key)
            batch["obs"].block_until_ready()  # a function's results are ready together
            return batch

        def prioritized() -> Any:
            self.key, batch, indices, _ = draw(self.state, self.key)
            batch["obs"].block_until_ready()
            self.state = update(self.state, indices, priorities)
            return batch

        if self.prioritized:
            update = jax.jit(functions.set_priorities, donate_argnums=0)
            return {"jit": prioritized}
        return {"jit, ignoring episode ends" if self.kind == "sequence" else "jit": uniform}

    def add(self, rows: Columns) -> Ways:
        add = jax.jit(self._functions(1, batched=False).add, donate_argnums=0)
        ready = cycle(jax.device_put(actor_steps(rows)))

        def call() -> None:
            self.state = add(self.state, next(ready))

        return {"jit, of a row on the device": call}

    def extend(self, rows: Columns) -> Ways:
        add, ready = self._functions(1).add, jax.device_put(rows)

        def add_step(state: Any, rows: Any, t: Any) -> Any:  # JAX has no views, so it slices as it adds
            step = jax.tree.map(lambda column: jax.lax.dynamic_slice_in_dim(column, t, ENVIRONMENTS), rows)
            return add(state, step)

        jitted, times = jax.jit(add_step, donate_argnums=0), cycle(jax.device_put(list(range(EPISODE))))

        def call() -> None:
            self.state = jitted(self.state, ready, next(times))

        return {"jit, of rows on the device, ignoring episodes": call}

    def flush(self) -> None:
        jax.block_until_ready(self.state)
