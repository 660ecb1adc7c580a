"""Times a server that blocks while it waits for the GPU against one that yields."""

from contextlib import ExitStack

from appending import checked_append
from server import serve
from setting import Setting
from timing import Call, Side
from training import Trainer
from workload import Workload, control_rows

_WAYS = ("block", "yield")


def time_waits(setting: Setting) -> None:
    with ExitStack() as stack:
        servers = [stack.enter_context(serve(setting, f"--gpu-wait={way}")) for way in _WAYS]
        work = Workload(setting)
        trainer, tables = Trainer(work), [work.table(server) for server in servers]

        def compare(title: str, calls: list[Call]) -> None:
            named = zip(_WAYS, calls, servers, strict=True)
            work.timer.compare(title, [Side(f"`--gpu-wait {way}`", call, s.pid) for way, call, s in named])

        def draws(n: int) -> list[Call]:
            return [stack.enter_context(work.batches(table, n)).__next__ for table in tables]

        compare("uniform, 256 control rows", draws(setting.size(256, 8)))
        rows = control_rows(work.envs, seed=1)
        compare("append of 4,096 rows", [checked_append(t, work.to_device(rows), rows) for t in tables])
        compare("a busy trainer's step", list(map(trainer.fed_by, draws(trainer.batch_size))))
