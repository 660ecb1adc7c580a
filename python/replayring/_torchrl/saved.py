"""A storage's rows in a state_dict or in a directory. What TorchRL's own storages saved loads too."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import LazyTensorStorage

from .._errors import InvalidError

if TYPE_CHECKING:
    from .storage import TableStorage


def storage_state(storage: "TableStorage") -> dict[str, Any]:
    """Holds only tensors and numbers, so that `torch.load` takes it with `weights_only`."""
    with storage.rows.pinned() as extent:
        columns = storage.columns()
    columns.pop("_priority", None)  # the sampler saves them
    state = {"_columns": columns, "_len": extent.size, "_cursor": extent.cursor}
    return state | ({"_defaults": dict.fromkeys(names, 0)} if (names := storage.rows.defaults()) else {})


def load_storage_state(storage: "TableStorage", state: Mapping[str, Any]) -> None:
    if "_columns" in state:
        is_full = state["_len"] == storage.max_size  # otherwise the writer's state puts the rows in order
        storage.replace(dict(state["_columns"]), int(state["_cursor"]) if is_full else 0)
        storage.rows.added.update(state.get("_defaults", {}).keys())
    elif isinstance(rows := state.get("_storage"), list):  # from a ListStorage
        members = [row if isinstance(row, TensorDict) else _from_state(row) for row in rows]
        copy_rows(storage, lazy_stack(members) if members else None)
    elif isinstance(rows, Mapping):
        data = _from_state(rows) if state["_len"] else None
        copy_rows(
            storage, None if data is None else data[: state["_len"] // data.shape[1 : storage.ndim].numel()]
        )
    else:
        raise InvalidError("the state is not that of a storage of TensorDicts")


def _from_state(state: Any) -> Any:
    return TensorDict().load_state_dict(state, strict=False)


def load_pages(storage: "TableStorage", pages: Sequence[Mapping[str, torch.Tensor]], fields: Any) -> Any:
    """Loads the rows in a state_dict of version 0.1.0, and returns their priorities if they had any."""
    columns = {name: torch.cat([page[name] for page in pages]) for name in (pages[0] if pages else ())}
    narrow = {name: columns[name].bfloat16() for name, (dtype, _) in fields.items() if dtype == "bfloat16"}
    priorities = columns.pop("_priority", None)
    storage.replace(columns | narrow)
    return priorities


def copy_rows(storage: "TableStorage", data: Any) -> None:
    """Replaces the rows with those of a TensorDict, or with none."""
    storage.replace(
        {} if data is None else storage.to_columns(data, storage.ndim, data.shape[1 : storage.ndim])
    )


def _in_process(storage: "TableStorage") -> Any:
    """Returns one of TorchRL's own storages, since its checkpointers work on their tensors."""
    twin = LazyTensorStorage(storage.max_size, ndim=storage.ndim, compilable=True)
    twin.checkpointer = storage.checkpointer
    return twin


def dump_storage(storage: "TableStorage", path: Path) -> None:
    twin = _in_process(storage)
    with storage.rows.pinned() as extent:
        if storage.rows.find_table() and extent.size:
            data = storage.read(slice(None)).cpu()
            twin._init(data[0])
            twin._storage.zero_()  # or the file would get whatever the memory held
            twin.set(torch.arange(len(data)), data)
            twin._set_last_cursor(storage._last_cursor_index)
        else:
            twin._init(TensorDict({}, [1] * (storage.ndim - 1)))
    twin.dumps(path)


def load_storage(storage: "TableStorage", path: Path) -> None:
    twin = _in_process(storage)
    twin.loads(path)
    copy_rows(storage, twin[:] if len(twin) else None)
