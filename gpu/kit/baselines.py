"""Replay in plain torch, inside the trainer. Nothing here waits for the GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from timing import Call
from workload import ALPHA, BETA, GAMMA, Rows, Workload

Take = Callable[[Any, Any], Any]

TAKES: dict[str, Take] = {
    "torch indexing": lambda tensor, rows: tensor[rows],
    "torch index_select": lambda tensor, rows: tensor.index_select(0, rows),
}


class Uniform:
    def __init__(self, work: Workload, n: int) -> None:
        self.work, self.n = work, n

    def ways(self) -> dict[str, Call]:
        return {name: partial(self.draw, take) for name, take in TAKES.items()}

    def draw(self, take: Take) -> Rows:
        return self.gather(take, self.work.torch.randint(self.work.size, (self.n,), device=self.work.device))

    def gather(self, take: Take, rows: Any) -> Rows:
        return {name: take(tensor, rows) for name, tensor in self.work.tensors.items()}


class Prioritized(Uniform):
    """A draw also updates its rows' priorities."""

    def __init__(self, work: Workload, n: int) -> None:
        super().__init__(work, n)
        priorities = work.torch.from_numpy(work.priorities).to(work.device)
        self.masses, self.new_priorities = priorities**ALPHA, priorities[:n].clone()

    def draw(self, take: Take) -> Rows:
        torch, sums = self.work.torch, self.masses.cumsum(0)
        rows = torch.searchsorted(sums, torch.rand(self.n, device=self.work.device) * sums[-1])
        drawn = take(self.masses, rows.clamp_(max=self.work.size - 1))
        self.masses[rows] = self.new_priorities**ALPHA
        return self.gather(take, rows) | {"_weight": (drawn / drawn.min()) ** -BETA}


class ThreeStep(Uniform):
    """It relies on the environments' stepping together, which a table does not."""

    def __init__(self, work: Workload, n: int) -> None:
        super().__init__(work, n)
        torch, tensors = work.torch, work.tensors
        rows = torch.arange(work.size, device=work.device)
        goes_on = ~(tensors["terminated"] | tensors["truncated"])
        goes_on[-work.envs :] = False
        # Kept for each row, as an append could keep them: its successor or itself, and that one's discount.
        self.successors, self.factors = rows + goes_on * work.envs, goes_on * GAMMA
        self.last_factors = ~tensors["terminated"] * GAMMA

    def gather(self, take: Take, rows: Any) -> Rows:
        tensors = self.work.tensors
        reward, discount, last = take(tensors["reward"], rows), None, rows
        for _ in range(2):
            factor, last = take(self.factors, last), take(self.successors, last)
            discount = factor if discount is None else discount * factor
            reward.addcmul_(discount, take(tensors["reward"], last))
        batch = {name: take(tensors[name], rows) for name in ("obs", "action")}
        batch |= {name: take(tensors[name], last) for name in ("next_obs", "terminated", "truncated")}
        discount = take(self.last_factors, last) * GAMMA ** ((last - rows) // self.work.envs)
        return batch | {"reward": reward, "_discount": discount}


class Ring:
    """Overwrites the oldest rows of arrays in place. Their length is a multiple of each append's."""

    def __init__(self, arrays: Rows) -> None:
        self._arrays, self._size, self._next = arrays, len(arrays["obs"]), 0

    def append(self, rows: Rows) -> None:
        part = slice(self._next, self._next + len(rows["obs"]))
        for name, array in self._arrays.items():
            array[part] = rows[name]
        self._next = part.stop % self._size
