"""The kit's steps, the most informative first."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import agent
import appending
import device_tests
import framework_checks
import framework_timings
import inputs
import machine
import sampling
import service
import sharing
import training
import waiting
from frameworks import load_torch
from server import serve
from setting import Setting
from step import Step

# Time limits, in seconds. The first use of a framework may have to read gigabytes from a cold disk.
CHECK, FRAMEWORK, TIMING, COLD = 25, 45, 45, 90


def _served(setting: Setting, check: Callable[..., None], with_torch: bool = False) -> None:
    extras = [load_torch(setting)] if with_torch else []
    with serve(setting) as server:
        check(server.client, *extras)


def plan(setting: Setting) -> list[Step]:
    """The name of every timing starts with "time-", and that of no other step does."""

    def step(name: str, seconds: float, run: Callable[..., None], *arguments: Any, **options: Any) -> Step:
        return Step(name, partial(run, setting, *arguments, **options), seconds)

    def go(group: str) -> Step:
        return step(f"go-{group}", FRAMEWORK, device_tests.run_group, group)

    def served(name: str, check: Callable[..., None]) -> Step:
        return step(f"service-{name}", CHECK, _served, check)

    def ipc(name: str, check: Callable[..., None]) -> Step:
        return step(f"torch-{name}", CHECK, _served, check, with_torch=True)

    def appends(framework: str, seconds: float) -> list[Step]:
        return [
            step(f"{framework}-append-{name}", seconds, framework_checks.appends_from, framework, check)
            for name, check in inputs.CHECKS.items()
        ]

    def batches(kind: str) -> Step:
        return step(f"time-{kind}", TIMING, sampling.time_batches, kind, [256, 32_768])

    return [
        # Whether anything works: the driver, the kernels, and memory shared with torch.
        step("machine", CHECK, machine.describe),
        step("server-starts", CHECK, machine.server_starts),
        go("moves"),
        go("draws"),
        served("rows", service.rows_come_back_unchanged),
        Step("torch-starts", partial(machine.torch_starts, setting), COLD, partial(import_module, "torch")),
        ipc("dtypes", sharing.every_dtype_goes_in_and_comes_out),
        step("agent-learns", FRAMEWORK, agent.an_agent_learns),
        # The figures that decide what to build next.
        batches("uniform"),
        step("time-trainer", TIMING, training.time_busy_trainer),
        step("time-append", TIMING, appending.time_appends, episodes=False),
        step("time-gather", TIMING, device_tests.time_gather),
        step("time-draw", TIMING, device_tests.time_draw),
        # The races that the simulated driver cannot run for real.
        ipc("dropped-batch", sharing.a_slot_waits_for_the_work_on_its_dropped_batch),
        ipc("cloned-batch", sharing.a_cloned_batch_is_complete_on_any_stream),
        ipc("late-rows", sharing.an_append_waits_for_the_work_that_makes_its_rows),
        ipc("no-stall", sharing.priorities_do_not_stall_the_stream),
        step("jax-runs-ahead", COLD, framework_checks.a_jax_trainer_may_run_ahead),
        step("jax-late-rows", FRAMEWORK, framework_checks.jax_rows_are_waited_for),
        step("cupy-late-rows", FRAMEWORK, framework_checks.cupy_rows_are_waited_for),
        # The other kernels, and the other checks with torch.
        *(go(group) for group in device_tests.GROUPS if group not in ("moves", "draws")),
        *appends("torch", CHECK),
        ipc("draws", sharing.the_gpu_draws_what_the_host_does),
        ipc("frames", sharing.frames_from_the_gpu_are_stored_once),
        ipc("episodes", sharing.episodes_and_frames_work_as_from_the_host),
        ipc("priorities", sharing.priorities_from_the_gpu_steer_as_from_the_host),
        ipc("bad-priority", sharing.a_bad_priority_raises_by_the_close),
        ipc("held-batches", sharing.held_batches_never_change),
        step("torch-outlives-server", CHECK, framework_checks.a_batch_outlives_its_server),
        # The other targets.
        batches("prioritized"),
        batches("3-step"),
        step("time-append-episodes", TIMING, appending.time_appends, episodes=True),
        step("time-host-actors", TIMING, training.time_trainer_with_actors, from_gpu=False),
        step("time-cuda-actors", TIMING, training.time_trainer_with_actors, from_gpu=True),
        step("time-gpu-wait", TIMING, waiting.time_waits),
        # What the steps above have mostly shown already.
        served("priorities", service.priorities_steer_the_draws),
        served("graphs", service.graphs_compute_as_numpy_does),
        served("concurrent", service.concurrent_clients_see_whole_rows),
        served("too-large", service.a_table_larger_than_the_card_is_refused),
        *appends("jax", FRAMEWORK),
        *appends("cupy", FRAMEWORK),
        step("time-pixels", TIMING, sampling.time_batches, "uniform", [32, 256], pixels=True),
        step("time-pixels-prioritized", TIMING, sampling.time_batches, "prioritized", [32], pixels=True),
        step("time-jax", TIMING, framework_timings.time_jax),
        step("time-cupy", TIMING, framework_timings.time_cupy),
        step("time-torchrl", TIMING, sampling.time_torchrl),
    ]
