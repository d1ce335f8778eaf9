"""Where each version of LeRobot keeps the rows, the videos and what it says about them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diskreplay.optional import require

pa = require("pyarrow", "parquet")
pq = require("pyarrow.parquet", "parquet")

FILES_IN_CHUNK = 1000
DATA_FILE_MB = 100
VIDEO_FILE_MB = 200
_SMALL_BYTES = 128 << 10
_GROUP_PARTS = 256
"""Up to this many small tables share a row group."""

Statistics = dict[str, dict[str, Any]]
"""By feature, and then by statistic."""


class FolderLayout(ABC):
    """`columns` are further columns of the table of episodes."""

    DATA_PATH: str
    VIDEO_PATH: str
    shares_files: bool
    """Whether a file has several episodes, so that the table of episodes says where each one is."""

    def __init__(self, root: Path, columns: dict[str, list[Any]]):
        self.root = root
        self._columns = columns
        self._data = Tables(root, self.DATA_PATH, DATA_FILE_MB if self.shares_files else 0)
        (root / "meta").mkdir()

    def video_file(self, camera: str, number: int) -> Path:
        return self.root / _filled(self.VIDEO_PATH, number, video_key=camera)

    def add_rows(self, columns: dict[str, Any], features: Mapping[str, Mapping[str, Any]]) -> None:
        """Hugging Face's `datasets` learns from the file which columns are images, and which have several axes."""
        fields = []
        images = {}
        for name, column in columns.items():
            dtype, shape = features[name]["dtype"], features[name]["shape"]
            marks = None
            if dtype == "image":
                images[name] = {"_type": "Image"}
            elif len(shape) > 1:
                marks = {
                    "ARROW:extension:name": f"datasets.features.features.Array{len(shape)}DExtensionType",
                    "ARROW:extension:metadata": json.dumps([shape, dtype]),
                }
            fields.append(pa.field(name, column.type, metadata=marks))
        described = {"huggingface": json.dumps({"info": {"features": images}})} if images else None
        self._data.add(pa.table(list(columns.values()), schema=pa.schema(fields, described)))

    @abstractmethod
    def end_episode(self, row: dict[str, Any], start: int, places: dict[str, Any], statistics: Statistics) -> None:
        """`start` is the number of its first frame in the dataset, and `places` say where its videos are."""

    @abstractmethod
    def finish(self, info: dict[str, Any], statistics: Statistics, tasks: list[str]) -> None: ...

    def close(self) -> None:
        self._data.close()

    def _write_info(self, version: str, info: dict[str, Any], statistics: Statistics) -> None:
        has_videos = any(feature["dtype"] == "video" for feature in info["features"].values())
        paths = {"data_path": self.DATA_PATH, "video_path": self.VIDEO_PATH if has_videos else None}
        write_json(
            self.root / "meta/info.json", {"codebase_version": version} | info | paths | {"chunks_size": FILES_IN_CHUNK}
        )
        write_json(self.root / "meta/stats.json", statistics)


class Version3(FolderLayout):
    DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    shares_files = True

    def __init__(self, root: Path, columns: dict[str, list[Any]]):
        super().__init__(root, columns)
        self._episodes = Tables(root, self.DATA_PATH.replace("data", "meta/episodes"), DATA_FILE_MB)
        self._typed = {name: pa.array(values) for name, values in columns.items()}  # a None alone would have no type

    def end_episode(self, row: dict[str, Any], start: int, places: dict[str, Any], statistics: Statistics) -> None:
        row = row | {"dataset_from_index": start, "dataset_to_index": start + row["length"]} | places
        for prefix, tables in ("data", self._data), ("meta/episodes", self._episodes):
            row |= {f"{prefix}/{name}": number for name, number in tables.place.items()}
        row |= {
            f"stats/{feature}/{name}": values for feature, own in statistics.items() for name, values in own.items()
        }
        table = pa.Table.from_pylist([row])
        for name, column in self._typed.items():
            table = table.append_column(name, column.slice(row["episode_index"], 1))
        self._episodes.add(table)
        self._episodes.end_episode()
        self._data.end_episode()

    def finish(self, info: dict[str, Any], statistics: Statistics, tasks: list[str]) -> None:
        sizes = {"data_files_size_in_mb": DATA_FILE_MB, "video_files_size_in_mb": VIDEO_FILE_MB}
        self._write_info("v3.0", info | sizes, statistics)
        write_numbered(self.root / "meta/tasks.parquet", "task", tasks)

    def close(self) -> None:
        try:
            self._episodes.close()
        finally:
            super().close()


class Version2(FolderLayout):
    DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    shares_files = False

    def end_episode(self, row: dict[str, Any], start: int, places: dict[str, Any], statistics: Statistics) -> None:
        number = row["episode_index"]
        further = {name: values[number] for name, values in self._columns.items() if values[number] is not None}
        self._add_lines("episodes", [row | further])
        self._add_lines("episodes_stats", [{"episode_index": number, "stats": _as_version_2_wants(statistics)}])
        self._data.end_episode()

    def finish(self, info: dict[str, Any], statistics: Statistics, tasks: list[str]) -> None:
        cameras = sum(feature["dtype"] == "video" for feature in info["features"].values())
        episodes = info["total_episodes"]
        totals = {"total_videos": cameras * episodes, "total_chunks": -(-episodes // FILES_IN_CHUNK)}
        self._write_info("v2.1", info | totals, statistics)
        self._add_lines("tasks", [{"task_index": number, "task": task} for number, task in enumerate(tasks)])

    def _add_lines(self, name: str, rows: list[dict[str, Any]]) -> None:
        with (self.root / f"meta/{name}.jsonl").open("a") as file:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)


def _as_version_2_wants(statistics: Statistics) -> Statistics:
    """It has no quantiles, and insists on three channels for whatever has "image" in its name."""
    return {
        feature: {name: values for name, values in own.items() if not name.startswith("q")}
        for feature, own in statistics.items()
        if "image" not in feature or (len(own["mean"]) == 3 and isinstance(own["mean"][0], list))
    }


class Tables:
    """Numbered Parquet files of about so many MiB each. An episode lies in one of them."""

    def __init__(self, root: Path, template: str, megabytes: int):
        self._limit = megabytes << 20
        self._root = root
        self._template = template
        self._writer: Any = None
        self._number = 0
        self._size = 0
        self._waiting: list[Any] = []

    @property
    def place(self) -> dict[str, int]:
        """The file that the next rows go to."""
        return place_of(self._number)

    def add(self, table: Any) -> None:
        self._waiting.append(table)
        self._size += table.nbytes
        if len(self._waiting) == _GROUP_PARTS or table.nbytes > _SMALL_BYTES:
            self._write_group()

    def end_episode(self) -> None:
        if self._size >= self._limit:
            self.close()
            self._number += 1
            self._size = 0

    def close(self) -> None:
        try:
            self._write_group()
        finally:
            writer, self._writer = self._writer, None
            if writer is not None:
                writer.close()

    def _write_group(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        if self._writer is None:
            path = self._root / _filled(self._template, self._number)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(path, waiting[0].schema, use_dictionary=False)
        self._writer.write_table(pa.concat_tables(waiting))


def place_of(file_number: int) -> dict[str, int]:
    return {"chunk_index": file_number // FILES_IN_CHUNK, "file_index": file_number % FILES_IN_CHUNK}


def _filled(template: str, number: int, video_key: str = "") -> str:
    """In v2 a file has one episode, and so its number."""
    place = place_of(number)
    return template.format(**place, episode_chunk=place["chunk_index"], episode_index=number, video_key=video_key)


def write_numbered(path: Path, kind: str, texts: list[str]) -> None:
    """Write the tasks or the subtasks. LeRobot reads them with pandas, and needs the text to be the index."""
    types = {f"{kind}_index": ("int64", "int64"), kind: ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
        for name, (pandas_type, numpy_type) in types.items()
    ]
    for_pandas = {"index_columns": [kind], "column_indexes": [], "columns": columns}
    table = pa.table({f"{kind}_index": range(len(texts)), kind: texts}, metadata={"pandas": json.dumps(for_pandas)})
    pq.write_table(table, path)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=4))
