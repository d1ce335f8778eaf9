"""What the folder meta/ of a LeRobot dataset says: its features, episodes and tasks, and where their files are."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.whole_files import read_json, refuse_lfs_pointer
from diskreplay.formats.readers.lerobot_origin import IMPORTED_LENGTH, SPLIT
from diskreplay.optional import require

OUR_FILE = "meta/diskreplay.json"
"""In a dataset that diskreplay exported: what LeRobot has no place for, such as each episode's info."""
LANGUAGE = ("language_persistent", "language_events")
SUBTASKS = "subtask_index"
SUBTASKS_FILE = "meta/subtasks.parquet"
LINK_FORMAT = "diskreplay"
"""The `storage_format` of a dataset that only points at a store."""
LINK_FILE = "meta/diskreplay_link.json"
LINK_FRAMES = "meta/frames"
OWN_FOLDERS = ("meta", "data", "videos")
OWN_FILES = (
    OUR_FILE,
    SUBTASKS_FILE,
    *(f"meta/{name}" for name in ("info.json", "stats.json", "tasks.parquet")),
    *(f"meta/{name}.jsonl" for name in ("tasks", "episodes", "episodes_stats")),
)
"""Those that an export writes afresh."""
_OWN_INFO = ("codebase_version", "robot_type", "fps", "splits", "features", "chunks_size", "storage_format")

_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
"""What LeRobot takes a depth video's scale to be where its description does not say."""

Episode = dict[str, Any]


class Metadata:
    def __init__(self, root: Path):
        self.root = root
        self.info: dict[str, Any] = read_json(root / "meta/info.json")
        if self.info.get("storage_format") == LINK_FORMAT:
            raise InvalidInput(f"it only links to a store, which {LINK_FILE} names. Open or merge that store instead.")
        self.version = str(self.info["codebase_version"])
        if not self.version.startswith(("v2.", "v3.")):
            raise InvalidInput(
                f"it is a LeRobot {self.version} dataset, and only v2 and v3 are read. Convert it with LeRobot."
            )
        self.features: dict[str, dict[str, Any]] = self.info["features"]
        self.fps = self.info["fps"]
        self.episodes = self._episodes()
        self.tasks = self._tasks()
        ours = root / OUR_FILE
        self.exported = read_json(ours) if ours.is_file() else {}

    def of_dtype(self, dtype: str) -> list[str]:
        return [name for name, feature in self.features.items() if feature["dtype"] == dtype]

    def file(self, episode: Episode, camera: str | None = None) -> Path:
        """Return the Parquet file with an episode's rows, or the video with a camera's frames of it."""
        prefix = f"videos/{camera}/" if camera else "data/"
        values = {
            "episode_index": episode["episode_index"],
            "episode_chunk": episode["episode_index"] // self.info.get("chunks_size", 1000),
            "chunk_index": episode.get(f"{prefix}chunk_index"),
            "file_index": episode.get(f"{prefix}file_index"),
            "video_key": camera,
        }
        template = self.info["video_path" if camera else "data_path"]
        filled = re.sub(r"\{(\w+)(?::(\d{0,2}d))?\}", lambda match: format(values[match[1]], match[2] or ""), template)
        name = Path(filled)
        if name.is_absolute() or ".." in name.parts:
            raise InvalidInput(f"meta/info.json points outside the dataset, to {name}. Correct its path templates.")
        return self.root / name

    def episode_info(self, episode: Episode) -> dict[str, Any]:
        """Return its number, split and further columns, and the info that it had in the store that exported it."""
        number = episode["episode_index"]
        info = {"episode_index": number}
        exported = self.exported.get("episodes", [])
        if 0 <= number < len(exported) and exported[number]["length"] == episode["length"]:
            info |= exported[number]["info"]
        if "language_persistent" in self.features:
            info[IMPORTED_LENGTH] = episode["length"]
        split = next((name for name, numbers in self._splits.items() if number in numbers), None)
        if split is not None:
            info[SPLIT] = split
        for name, kind in self.episode_columns.items():
            value = episode.get(name)
            if value is not None and kind == "nested":
                info |= {name: json.dumps(value, ensure_ascii=False, default=str), IMPORTED_LENGTH: episode["length"]}
            elif value is not None and value == value:  # pandas leaves a NaN for a missing value
                info[name] = value
        return info

    @cached_property
    def episode_columns(self) -> dict[str, str]:
        """As for `Origin`."""
        types: dict[str, set[type]] = {}
        for episode in self.episodes:
            for name, value in episode.items():
                if value is not None and not is_episode_bookkeeping(name):
                    types.setdefault(name, set()).add(float if type(value) is int else type(value))
        return {name: "plain" if own in ({bool}, {float}, {str}) else "nested" for name, own in types.items()}

    @cached_property
    def _splits(self) -> dict[str, range]:
        """There are none if all episodes are for training."""
        splits = self.info.get("splits")
        if not isinstance(splits, dict) or set(splits) <= {"train"}:
            return {}
        bounds = {name: re.fullmatch(r"(\d{1,12}):(\d{1,12})", str(text)) for name, text in splits.items()}
        return {name: range(int(match[1]), int(match[2])) for name, match in bounds.items() if match}

    def further_info(self) -> dict[str, Any]:
        """Return the entries of meta/info.json that do not follow from the data."""
        return {
            name: value
            for name, value in self.info.items()
            if name not in _OWN_INFO and not name.startswith("total_") and not name.endswith(("_path", "_in_mb"))
        }

    def subtasks(self) -> list[str]:
        """Return the words that the numbers in the column `SUBTASKS` stand for."""
        found = _numbered(self.root / SUBTASKS_FILE, "subtask") if SUBTASKS in self.features else {}
        return [found[number] for number in range(len(found))] if sorted(found) == list(range(len(found))) else []

    def _episodes(self) -> list[Episode]:
        listed = self.root / "meta/episodes.jsonl"
        if listed.is_file():
            return list(read_json(listed, lines=True))
        episodes = []
        for file in sorted(self.root.glob("meta/episodes/*/*.parquet")):
            refuse_lfs_pointer(file)
            with require("pyarrow.parquet", "parquet").ParquetFile(file) as opened:
                wanted = [name for name in opened.schema_arrow.names if not name.startswith("stats/")]
                episodes += opened.read(wanted).to_pylist()
        return sorted(episodes, key=lambda episode: episode["episode_index"])

    def _tasks(self) -> dict[int, str]:
        if (self.root / "meta/tasks.jsonl").is_file():
            return {
                row["task_index"]: str(row["task"]) for row in read_json(self.root / "meta/tasks.jsonl", lines=True)
            }
        return _numbered(self.root / "meta/tasks.parquet", "task")


def is_episode_bookkeeping(column: str) -> bool:
    """Whether LeRobot itself has this column in its table of episodes."""
    is_place = column.startswith(("data/", "videos/", "meta/", "stats/"))
    return is_place or column in ("episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index")


def names_in(feature: Mapping[str, Any]) -> list[str] | None:
    """Return the names of a vector's elements. They come as a list, a list in a list or a list in a dict."""
    names = feature.get("names")
    if isinstance(names, dict):
        has_positions = all(isinstance(position, int) for position in names.values())
        names = sorted(names, key=names.__getitem__) if has_positions else list(names.values())
    if not isinstance(names, list):
        return None
    flat = [str(each) for group in names for each in (group if isinstance(group, list) else [group])]
    return flat if flat and feature.get("shape") == [len(flat)] else None


def facts_in(feature: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is said about a camera's encoding."""
    return (feature.get("video_info") or {}) | (feature.get("info") or {})


def depth_in(feature: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what a depth camera's values mean, or None if this is no depth camera."""
    facts = facts_in(feature)
    if not (facts.get("is_depth_map") or facts.get("video.is_depth_map")):
        return None
    scale = {"depth_unit": facts.get("depth_unit")}
    if feature["dtype"] == "video":
        for name, default in _DEPTH_DEFAULTS.items():
            value = facts.get(f"video.{name}")
            scale[name] = default if value is None else value
    return scale


def _numbered(file: Path, kind: str) -> dict[int, str]:
    """Read the tasks or the subtasks. The text is a pandas index, which has no name in the files of older releases."""
    if not file.is_file():
        return {}
    refuse_lfs_pointer(file)
    with require("pyarrow.parquet", "parquet").ParquetFile(file) as opened:
        rows = opened.read().to_pylist()
    return {row[f"{kind}_index"]: str(row[kind] if kind in row else row["__index_level_0__"]) for row in rows}
