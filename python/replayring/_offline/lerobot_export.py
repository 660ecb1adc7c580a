"""Writes an export as a LeRobot dataset of version 3.0."""

import io
import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from tqdm import tqdm

from .._data.arrays import Array
from .._errors import InvalidError
from .._fields import STRING, Field
from .arrow import to_column
from .exported import Exported
from .lerobot_features import NUMBERING, check_complete, describe, find_episodes, is_picture, picture_size
from .lerobot_meta import DONE, INFO, inside
from .lerobot_stats import Stats
from .rows import CHUNK_BYTES
from .video import ENCODINGS, Encoder

_PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH = f"data/{_PLACE}.parquet"
_VIDEO_PATH = f"videos/{{video_key}}/{_PLACE}.mp4"
_FILES_IN_CHUNK = 1000
_DATA_MB, _VIDEO_MB = 100, 200
_FILE_EPISODES = 1000  # bounds the metadata that waits in memory
# LeRobot compares a frame's time in float32, to within 0.0001 s. That fails from 1,024 s on.
_FILE_SECONDS = 1000


@dataclass
class Options:
    fps: int
    features: Mapping[str, str]  # the field of each
    task: str | None  # or else the field `task` has it
    video: str | None
    robot_type: str | None
    names: Mapping[str, Sequence[str]]

    def check(self, fields: Mapping[str, Field]) -> None:
        if not (isinstance(self.fps, int | float) and self.fps >= 1 and self.fps % 1 == 0):
            raise InvalidError(f"fps is {self.fps!r}, want a whole number of steps in a second")
        self.fps = int(self.fps)
        if self.video is not None and self.video not in ENCODINGS:
            raise InvalidError(f"video is {self.video!r}, want {', '.join(map(repr, ENCODINGS))} or None")
        least = ENCODINGS[self.video].least_side if self.video else 1
        for name in self.features.values():
            if is_picture(fields[name]) and min(picture_size(fields[name])) < least:
                raise InvalidError(
                    f"field {name!r} is too small for {self.video}, which wants {least} pixels a side"
                )
        has_tasks = "task" in fields and fields["task"].dtype == STRING
        if not (isinstance(self.task, str) or (self.task is None and has_tasks)):
            raise InvalidError('LeRobot needs a task: give its text as task, or a string field named "task"')
        shapes = {name: fields[name].shape or (1,) for name in self.features.values()}
        for name, names in self.names.items():
            if isinstance(names, str) or shapes.get(name) != (len(names),):
                raise InvalidError(
                    f"names has {names!r:.80} for {name!r}, want one for each value of a vector"
                )


def write(source: str, root: Path, options: Options, progress: bool) -> None:
    table = Exported(source)
    if not table.rows:
        raise InvalidError("the table has no rows")
    check_complete(table, list(options.features.values()))
    episodes, flags = find_episodes(table)
    writer = _Writer(table, root, options, flags)
    with closing(writer), tqdm(desc="writing", total=table.rows, unit=" rows", disable=not progress) as bar:
        for rows in episodes:
            writer.add_episode(rows)
            bar.update(len(rows))
        writer.finish()
    if writer.replaced:
        replaced = ", ".join(sorted(writer.replaced))
        warnings.warn(
            f"counted {replaced} afresh, as LeRobot needs; rename keeps a field's own values", stacklevel=3
        )


class _Writer:
    """The data, the episodes' metadata and each camera go to files of one number, which end together."""

    def __init__(self, table: Exported, root: Path, options: Options, flags: Mapping[str, Array]) -> None:
        self._table, self._root, self._options = table, root, options
        self._flags = (
            {} if DONE in options.features else {k: flags[k] for k in flags.keys() - options.features}
        )
        fields = {key: table.fields[name] for key, name in options.features.items()}
        self._pictures = [key for key, field in fields.items() if is_picture(field)]
        self._videos = self._pictures if options.video else []
        fields |= dict.fromkeys(sorted(self._flags), Field("bool")) | {
            k: Field(t) for k, t in NUMBERING.items()
        }
        self._features = {key: self._describe(key, field) for key, field in fields.items()}
        self._stats = self._new_stats(table.rows)
        self._own_numbering = (NUMBERING.keys() & table.fields.keys()) - {*options.features.values()}
        self.replaced: set[str] = set()  # those of them whose values are not the dataset's
        self._tasks: dict[str, int] = {}
        self._episodes = self._rows = self._file = 0  # how many are finished
        self._opened = ExitStack()
        self._data: Any = None
        self._encoders: dict[str, Encoder] = {}
        self._records: list[dict[str, Any]] = []  # of the episodes in the open files

    def _describe(self, key: str, field: Field) -> dict[str, Any]:
        if key not in self._pictures:
            return describe(field, self._options.names.get(self._options.features.get(key, "")))
        height, width = picture_size(field)
        entry = {"dtype": "image", "shape": [height, width, 3], "names": ["height", "width", "channels"]}
        if not self._options.video:
            return entry
        encoding = ENCODINGS[self._options.video]
        info = {"height": height, "width": width, "codec": encoding.codec, "pix_fmt": encoding.pixels}
        info |= {"is_depth_map": False, "fps": self._options.fps, "channels": 3}
        return {
            **entry,
            "dtype": "video",
            "info": {f"video.{k}": x for k, x in info.items()} | {"has_audio": False},
        }

    def _new_stats(self, rows: int) -> dict[str, Stats]:
        return {
            key: Stats(rows, key in self._pictures)
            for key, x in self._features.items()
            if x["dtype"] != STRING
        }

    def _place(self) -> dict[str, int]:
        return {"chunk_index": self._file // _FILES_IN_CHUNK, "file_index": self._file % _FILES_IN_CHUNK}

    def _path(self, template: str, **values: str) -> Path:
        path = inside(self._root, template.format(**self._place(), **values))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def add_episode(self, rows: Array) -> None:
        if self._records and self._is_full(len(rows)):
            self._end_files()
        stats, tasks, done = self._new_stats(len(rows)), dict[str, None](), 0
        for part in self._table.split(rows, CHUNK_BYTES):
            values, texts = self._values(part, done)
            for key in stats:
                stats[key].add(values[key])
                self._stats[key].add(values[key])
            self._write(values)
            tasks |= dict.fromkeys(texts)
            done += len(part)
        record = {"episode_index": self._episodes, "tasks": list(tasks), "length": done}
        record |= {"dataset_from_index": self._rows, "dataset_to_index": self._rows + done}
        for kind in "data", *(f"videos/{key}" for key in self._videos), "meta/episodes":
            record |= {f"{kind}/{name}": number for name, number in self._place().items()}
        for key, encoder in self._encoders.items():
            record[f"videos/{key}/from_timestamp"] = (encoder.frames - done) / self._options.fps
            record[f"videos/{key}/to_timestamp"] = encoder.frames / self._options.fps
        record |= {f"stats/{key}/{name}": x for key in stats for name, x in stats[key].result().items()}
        self._records.append(record)
        self._episodes, self._rows = self._episodes + 1, self._rows + done

    def _values(self, rows: Array, done: int) -> tuple[dict[str, Any], list[str]]:
        """Returns the features and the tasks of some rows, which follow `done` others of their episode."""
        taken, task = self._table.take(self._options.features.values(), rows), self._options.task
        values = {key: taken[name] for key, name in self._options.features.items()}
        for key in (key for key in self._pictures if values[key].shape[3] != 3):
            values[key] = np.moveaxis(values[key], 1, 3)
        if task is None:
            texts = [row.tobytes().decode() for row in self._table.take(["task"], rows)["task"]]
        else:
            texts = [task] * len(rows)
        steps = np.arange(done, done + len(rows), dtype=np.int64)
        values |= {key: flags[rows] for key, flags in self._flags.items()}
        values |= {"timestamp": (steps / self._options.fps).astype(np.float32), "frame_index": steps}
        values |= {"episode_index": np.full_like(steps, self._episodes), "index": self._rows + steps}
        values["task_index"] = np.array(
            [self._tasks.setdefault(x, len(self._tasks)) for x in texts], np.int64
        )
        for name, own in self._table.take(self._own_numbering, rows).items():
            if not np.array_equal(own, values[name]):
                self.replaced.add(name)
        return values, texts

    def _write(self, values: Mapping[str, Any]) -> None:
        data = pa.table(
            {key: self._column(key, values[key]) for key in self._features if key not in self._videos}
        )
        if self._data is None:
            # This tells `datasets`, and so Hugging Face's viewer, which structs are pictures.
            images = {key: {"_type": "Image"} for key in self._pictures if key not in self._videos}
            schema = data.schema.with_metadata({"huggingface": json.dumps({"info": {"features": images}})})
            self._data = self._opened.enter_context(pq.ParquetWriter(self._path(_DATA_PATH), schema))
            for key in self._videos:
                path, encoding = self._path(_VIDEO_PATH, video_key=key), ENCODINGS[str(self._options.video)]
                encoder = Encoder(path, encoding, self._options.fps, *values[key].shape[1:3])
                self._encoders[key] = self._opened.enter_context(closing(encoder))
        self._data.write_table(data)
        for key, encoder in self._encoders.items():
            encoder.add(values[key])

    def _column(self, key: str, value: Any) -> Any:
        feature = self._features[key]
        if feature["dtype"] == "image":
            kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
            return pa.array([{"bytes": _png(picture), "path": None} for picture in value], kind)
        if feature["dtype"] == STRING:
            return to_column(value, is_text=True)
        return to_column(value.reshape(-1) if feature["shape"] == [1] else value)

    def _is_full(self, coming: int) -> bool:
        limits = {self._path(_VIDEO_PATH, video_key=key): _VIDEO_MB for key in self._videos}
        limits[self._path(_DATA_PATH)] = _DATA_MB
        return (
            len(self._records) == _FILE_EPISODES
            or any(path.exists() and path.stat().st_size >= most << 20 for path, most in limits.items())
            or any(
                each.frames + coming > _FILE_SECONDS * self._options.fps for each in self._encoders.values()
            )
        )

    def _end_files(self) -> None:
        for encoder in self._encoders.values():
            encoder.finish()
        self.close()
        pq.write_table(pa.Table.from_pylist(self._records), self._path(f"meta/episodes/{_PLACE}.parquet"))
        self._data, self._encoders, self._records, self._file = None, {}, [], self._file + 1

    def finish(self) -> None:
        self._end_files()
        tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        # LeRobot reads this file with pandas, and wants the text as its index.
        column = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"}
        pandas = {"index_columns": ["task"], "column_indexes": [], "columns": [{**column, "metadata": None}]}
        pq.write_table(
            tasks.replace_schema_metadata({"pandas": json.dumps(pandas)}), self._path("meta/tasks.parquet")
        )
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._options.robot_type,
            "total_episodes": self._episodes,
            "total_frames": self._rows,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_IN_CHUNK,
            "data_files_size_in_mb": _DATA_MB,
            "video_files_size_in_mb": _VIDEO_MB,
            "fps": self._options.fps,
            "splits": {"train": f"0:{self._episodes}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self._videos else None,
            "features": self._features,
        }
        stats = {key: each.result() for key, each in self._stats.items()}
        for name, content in (INFO, info), ("meta/stats.json", stats):
            self._path(name).write_text(json.dumps(content, indent=4), encoding="utf-8")

    def close(self) -> None:
        self._opened.close()


def _png(picture: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "PNG", compress_level=1)
    return file.getvalue()
