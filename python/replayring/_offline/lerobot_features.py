"""Decides how a table's fields and episodes appear in a LeRobot dataset."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._data.arrays import Array
from .._data.keys import key_of
from .._errors import InvalidError
from .._fields import HAS, STRING, Field
from .exported import Exported
from .lerobot_meta import DONE, REWARD, TRUNCATED
from .rows import pick

# Every dataset has these features, which the export computes.
NUMBERING = {
    "timestamp": "float32",
    **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), "int64"),
}
_MOST_AXES = 5


def is_picture(field: Field) -> bool:
    return field.dtype == "uint8" and len(field.shape) == 3 and 3 in (field.shape[0], field.shape[2])


def picture_size(field: Field) -> tuple[int, ...]:
    return field.shape[:2] if field.shape[2] == 3 else field.shape[1:]


def choose_features(
    fields: Mapping[str, Field],
    roles: Mapping[str, Any],
    picked: Sequence[str] | None,
    rename: Mapping[str, str],
) -> dict[str, str]:
    """Returns the field of each feature. `roles` is the table's `episodes`."""
    # These go into the dataset in another form.
    implied = [
        name for name in (roles["terminated"], roles["truncated"], "task", *NUMBERING) if name in fields
    ]
    implied = [
        name for name in implied if name not in rename and (name != "task" or fields[name].dtype == STRING)
    ]
    following = [n for n in roles["next"] if n.startswith("next_") and n[5:] in fields and n not in rename]
    names = pick(picked, [name for name in fields if name not in following], following)
    if picked is None and following:
        why = "LeRobot takes them from the next step, and has none after an episode's last"
        warnings.warn(f"left out {', '.join(following)}: {why}; fields can name them", stacklevel=3)
    if unknown := rename.keys() - {*names}:
        raise InvalidError(f"rename names {min(unknown)!r}, but the export has only {', '.join(names)}")
    features: dict[str, str] = {}
    for name in (name for name in names if name not in implied):
        key = rename.get(name) or (REWARD if name == roles["reward"] else _usual_key(name, fields[name]))
        if key in (*features, *NUMBERING, "task") or {*key} & {*"/\\"}:
            raise InvalidError(f"field {name!r} cannot be the feature {key!r}: give it another with rename")
        if (fields[name].ragged and fields[name].dtype != STRING) or len(fields[name].shape) > _MOST_AXES:
            raise InvalidError(
                f"field {name!r} is ragged or has over {_MOST_AXES} axes, which LeRobot does not take; "
                "leave it out with fields"
            )
        features[key] = name
    return features


def _usual_key(name: str, field: Field) -> str:
    """LeRobot's policies find their inputs by these names."""
    key = ".".join(map(key_of, name.split("."))).replace("/", ".")
    head, _, rest = key.partition(".")
    if head != "obs":
        return key
    if is_picture(field):
        return f"observation.images.{rest.removeprefix('images.')}" if rest else "observation.image"
    return f"observation.{rest or 'state'}"


def describe(field: Field, names: Sequence[str] | None) -> dict[str, Any]:
    """Returns the entry in `info.json` of a feature that is no picture."""
    dtype = "float32" if field.dtype == "bfloat16" else field.dtype
    return {"dtype": dtype, "shape": list(field.shape or (1,)), "names": names and list(names)}


def find_episodes(table: Exported) -> tuple[list[Array], dict[str, Array]]:
    """Returns the rows of each episode, oldest first, and LeRobot's end flags for all the rows.

    A gap ends an episode too, since LeRobot takes an episode's rows to follow each other.
    """
    roles, every = table.definition["episodes"], np.arange(table.rows)
    columns = table.take(["_stream", "_gap", *filter(None, (roles["terminated"], roles["truncated"]))], every)
    terminated, truncated = (
        columns[name].reshape(-1) != 0 if name else np.zeros(table.rows, bool)
        for name in (roles["terminated"], roles["truncated"])
    )
    order = np.argsort(columns["_stream"], kind="stable")
    streams, ends = columns["_stream"][order], (terminated | truncated | columns["_gap"])[order]
    ends |= np.append(streams[1:] != streams[:-1], True)
    episodes = sorted(np.split(order, np.flatnonzero(ends)[:-1] + 1), key=lambda rows: rows[0])
    done = np.zeros(table.rows, bool)
    done[order] = ends
    # Where nothing terminated, the flags would say only what the episodes do.
    return episodes, {DONE: done, TRUNCATED: done & ~terminated} if terminated.any() else {}


def check_complete(table: Exported, names: Sequence[str]) -> None:
    for name in (name for name in names if table.fields[name].late):
        if not table.take([HAS + name], np.arange(table.rows))[HAS + name].all():
            raise InvalidError(f"some rows still lack the late field {name!r}; leave it out with fields")
