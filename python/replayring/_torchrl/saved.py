"""A storage's rows in a state_dict, a pickle or a directory. What TorchRL's storages saved loads too."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import LazyTensorStorage

from .._adapters.home import Home, Url
from .._errors import InvalidError
from .rows import Rows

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


def rows_state(storage: "TableStorage", url: Url) -> dict[str, Any]:
    """Returns what a pickle or a deep copy holds of the rows. They will be restored at `url`."""
    rows, home = storage.rows, storage.rows.home
    with rows.pinned() as extent:
        return {
            "home": (url, None, home.ca_file, home.device),
            "max_size": extent.capacity if url else storage.max_size,  # one server stands for all the shards
            "sampler": rows.sampler,
            "optional": rows.optional,
            "defaults": rows.defaults(),
            "columns": storage.columns(),
            "cursor": extent.cursor,
            "count": rows.count,
        }


def restore_rows(storage: "TableStorage", state: Mapping[str, Any]) -> None:
    storage.rows = rows = Rows(Home(*state["home"]), state["max_size"])
    rows.sampler, rows.optional, rows.added = state["sampler"], state["optional"], set(state["defaults"])
    storage.replace(state["columns"], state["cursor"])
    rows.count = state["count"]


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
