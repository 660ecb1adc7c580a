"""Writes small datasets, and tells what an import made of one."""

import h5py
import numpy as np


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            if values is not None:
                file[name] = values
    return path


def flags(text):
    return np.array([mark != "." for mark in text], bool)


def story(table, obs="obs"):
    """Returns each stream as text: 3>4 is a step, with ! if it is terminated and ? if truncated."""
    rows, streams = table.scan(), {}
    for i, stream in enumerate(rows.streams):
        end = "!" * int(rows["terminated"][i]) + "?" * int(rows["truncated"][i])
        assert rows["reward"][i] == rows[obs][i, 0]
        streams.setdefault(stream, []).append(f"{rows[obs][i, 0]:g}>{rows['next_' + obs][i, 0]:g}{end}")
    return [" ".join(steps) for steps in streams.values()]
