"""Publishing and fetching a model's weights, against one copy of their bytes."""

import random
from collections.abc import Callable

import numpy as np

import replayring

from .arena import Arena
from .data import require
from .results import Result, Timing, at_most, ratio
from .system import serve

TENSORS = 300
BYTES_PER_ROW = 500  # of the size's control table, so 500 MB in full


def weights(arena: Arena) -> Result:
    arena.empty()
    length = BYTES_PER_ROW * arena.size.control // TENSORS // 4
    state = {f"layers.{i}.weight": np.full(length, i, np.float32) for i in range(TENSORS)}
    spare = [array.copy() for array in state.values()]

    def copy() -> None:
        for to, array in zip(spare, state.values(), strict=True):
            np.copyto(to, array)

    with serve(str(arena.scratch)) as server, replayring.connect(server.url) as client:
        policy = client.weights("policy", state)
        calls: dict[str, Callable[[], object]] = {
            "copy": copy,
            "publish": lambda: policy.publish(state),
            "fetch": policy.fetch,
        }
        timings = {name: Timing(name) for name in calls}
        policy.fetch()
        for _ in range(min(arena.size.passes, 11)):
            for name in random.sample(list(calls), len(calls)):
                timings[name].time(calls[name], 1, 0, [server.pid])
        for array in state.values():
            array += 1
        version, fetched = policy.publish(state), policy.fetch()
        same = (np.array_equal(fetched.state[name], array) for name, array in state.items())
        require(fetched.version == version and all(same), "the weights came back changed")
    what = f"{4 * length * TENSORS / 1e6:.0f} MB in {TENSORS} tensors, against one copy"
    verdicts = [
        at_most(f"{name} of {what}", ratio(timings[name].wall, timings["copy"].wall), 3)
        for name in ("publish", "fetch")
    ]
    return Result(verdicts, timings)
