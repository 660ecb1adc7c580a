"""Times `batches(device="cuda")` beside buffers that keep the same rows on the GPU inside the trainer."""

import logging
from contextlib import ExitStack
from typing import Any

from baselines import TAKES, Prioritized, ThreeStep, Uniform
from frameworks import require
from setting import Setting
from timing import Call, Side
from workload import ALPHA, BETA, GAMMA, served_workload

import replayring

# For each kind of draw: the table's kind, the options of `batches`, the baseline, and the target.
KINDS: dict[str, tuple[str, dict[str, Any], type[Uniform], float]] = {
    "uniform": ("uniform", {}, Uniform, 1.5),
    "3-step": ("episodes", {"n_step": 3, "gamma": GAMMA}, ThreeStep, 2),
    "prioritized": ("prioritized", {"beta": BETA}, Prioritized, 2),
}


def checked_draw(batches: replayring.Batches, baseline: Uniform) -> Call:
    """Checks one batch against the baseline, and returns a call that does the baseline's job."""
    batch, torch = next(batches), baseline.work.torch
    for take in TAKES.values():
        for name, want in baseline.gather(take, torch.as_tensor(batch.ids)).items():
            if not torch.allclose(batch[name].double(), want.double(), rtol=1e-5, atol=0):
                raise AssertionError(f"the batch's {name} is {batch[name]}, want {want}")
    if isinstance(baseline, Prioritized):
        return lambda: next(batches).update_priorities(baseline.new_priorities)
    return lambda: next(batches)


def time_batches(setting: Setting, kind: str, sizes: list[int], pixels: bool = False) -> None:
    """Times a tight loop on a table on the GPU, and on one in host memory. Pixel rows have no target."""
    table_kind, options, make_baseline, target = KINDS[kind]
    with served_workload(setting, pixels) as (server, work):
        tables = [work.table(server, table_kind, device) for device in (None, "cpu")]
        for n in sizes:
            baseline = make_baseline(work, setting.size(n, 32))
            with ExitStack() as stack:
                on_gpu, on_host = (
                    checked_draw(stack.enter_context(work.batches(table, baseline.n, **options)), baseline)
                    for table in tables
                )
                sides = [
                    work.timer.fastest(baseline.ways()),
                    Side("table on the GPU", on_gpu, server.pid, None if pixels else target),
                    Side("table on the host", on_host, server.pid),
                ]
                work.timer.compare(f"{kind}, {n:,} {'pixel' if pixels else 'control'} rows", sides)


def time_torchrl(setting: Setting) -> None:
    """Times batches of 256 against TorchRL with its storage on the GPU."""
    require("torchrl")
    logging.getLogger("torchrl").setLevel(logging.WARNING)  # it logs to standard output, and so to the report
    with served_workload(setting) as (server, work):
        for kind in ("uniform", "prioritized"):
            _, options, make_baseline, _ = KINDS[kind]
            baseline = make_baseline(work, setting.size(256, 32))
            with work.batches(work.table(server, kind), baseline.n, **options) as batches:
                ours = Side("table on the GPU", checked_draw(batches, baseline), server.pid)
                theirs = Side("TorchRL", _torchrl_draw(baseline))
                work.timer.compare(f"{kind}, 256 control rows", [theirs, ours])


def _torchrl_draw(like: Uniform) -> Call:
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedSampler, RandomSampler, ReplayBuffer

    work = like.work
    sampler = PrioritizedSampler(work.size, ALPHA, BETA) if isinstance(like, Prioritized) else RandomSampler()
    storage = LazyTensorStorage(work.size, device=work.device)
    buffer = ReplayBuffer(storage=storage, sampler=sampler, batch_size=like.n)
    indices = buffer.extend(TensorDict(work.tensors, [work.size]))
    if not isinstance(like, Prioritized):
        return buffer.sample
    buffer.update_priority(indices, work.torch.from_numpy(work.priorities).to(work.device))
    return lambda: buffer.update_priority(buffer.sample(return_info=True)[1]["index"], like.new_priorities)
