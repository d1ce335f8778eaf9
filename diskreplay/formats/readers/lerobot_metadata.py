"""What the folder meta/ of a LeRobot dataset says: its features, episodes and tasks, and where their files are."""

import re
from pathlib import Path
from typing import Any

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.whole_files import read_json, refuse_lfs_pointer
from diskreplay.optional import require

OUR_FILE = "meta/diskreplay.json"
"""In a dataset that diskreplay exported: each episode's length and info, which LeRobot has no place for."""

_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
"""What LeRobot takes a depth video's scale to be where its description does not say."""

Episode = dict[str, Any]


class Metadata:
    def __init__(self, root: Path):
        self.root = root
        self.info: dict[str, Any] = read_json(root / "meta/info.json")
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
        self._exported = read_json(ours)["episodes"] if ours.is_file() else []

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

    def exported_info(self, episode: Episode) -> dict[str, Any]:
        """Return the info that an episode had in the store that it was exported from, if any."""
        number = episode["episode_index"]
        if 0 <= number < len(self._exported) and self._exported[number]["length"] == episode["length"]:
            return dict(self._exported[number]["info"])
        return {}

    def dimension_names(self) -> dict[str, list[str]]:
        """Return the names of each vector's elements. They come as a list, a list in a list or a list in a dict."""
        found = {}
        for name, feature in self.features.items():
            names = feature.get("names")
            if isinstance(names, dict):
                has_positions = all(isinstance(position, int) for position in names.values())
                names = sorted(names, key=names.__getitem__) if has_positions else list(names.values())
            if not isinstance(names, list):
                continue
            flat = [str(each) for group in names for each in (group if isinstance(group, list) else [group])]
            if flat and feature.get("shape") == [len(flat)]:
                found[name] = flat
        return found

    def depth_scale(self, camera: str) -> dict[str, Any] | None:
        """Return what a depth camera's values mean, or None if this is no depth camera."""
        feature = self.features[camera]
        described = (feature.get("video_info") or {}) | (feature.get("info") or {})
        if not (described.get("is_depth_map") or described.get("video.is_depth_map")):
            return None
        scale = {"depth_unit": described.get("depth_unit")}
        if feature["dtype"] == "video":
            for name, default in _DEPTH_DEFAULTS.items():
                value = described.get(f"video.{name}")
                scale[name] = default if value is None else value
        return scale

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
            rows = read_json(self.root / "meta/tasks.jsonl", lines=True)
        elif (self.root / "meta/tasks.parquet").is_file():
            refuse_lfs_pointer(self.root / "meta/tasks.parquet")
            with require("pyarrow.parquet", "parquet").ParquetFile(self.root / "meta/tasks.parquet") as opened:
                rows = opened.read().to_pylist()
        else:
            rows = []
        # In v3 the text is a pandas index, which has no name in the files of older releases.
        return {row["task_index"]: str(row["task"] if "task" in row else row["__index_level_0__"]) for row in rows}
