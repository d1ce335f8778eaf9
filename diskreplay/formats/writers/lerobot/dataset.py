"""Choose a feature for each field, and write the dataset episode by episode."""

import re
import shutil
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from os import cpu_count
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import Block, End, Info
from diskreplay.errors import InvalidInput
from diskreplay.formats.readers.lerobot_metadata import OUR_FILE
from diskreplay.formats.writers import frames
from diskreplay.formats.writers.columns import ExportColumn, Role
from diskreplay.formats.writers.job import ExportJob, path_of
from diskreplay.formats.writers.lerobot import features, files
from diskreplay.formats.writers.lerobot.features import DoesNotFit, Feature, Images, Text, Video, pa
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.images import height_width_channels
from diskreplay.storage.manifest import Field
from diskreplay.store.schema import REWARD
from diskreplay.tree import Key, name_of

_TIMESTAMP = ("timestamp",)
_NUMBERING = ("frame_index", "episode_index", "index", "task_index")
_FLAGS = ("next.done", "next.terminated")
_TASK_NAMES = ("task", "language_instruction", "natural_language_instruction", "instruction")
"""A step's task is the first of these that is a text extra, with or without "step_" before it, or else episode info."""
_TIME_TOLERANCE = 1e-4
"""How far LeRobot lets a row's timestamp be from its frame's."""
_SMALLEST_SIDE = 8
_MOST_AXES = 5


def write(job: ExportJob, path: Path) -> None:
    plan = _Plan(job)
    while True:
        path.mkdir()
        try:
            with ExitStack() as stack:
                _Dataset(job, plan, path, stack).write()
            return
        except DoesNotFit as error:  # It is rare, so it is cheaper to start again than to read everything beforehand.
            plan.videos.remove(error.feature.name)
            job.notes.append(
                f"The frames of {error.feature.name} do not make one video as they are: they are padded, have "
                "gaps or are of several codecs."
            )
            shutil.rmtree(path)


class _Plan:
    """What has to be known before the first row is written."""

    def __init__(self, job: ExportJob):
        self.fps = frames.frame_rate(job)
        texts = [key for key, row in job.fields.items() if _is_text(row)]
        task_keys = [(prefix + name,) for name in _TASK_NAMES for prefix in ("", "step_")]
        self.task_key = next((key for key in task_keys if key in texts), None)
        self.task_info = next((name for name in _TASK_NAMES if job.survey.info_types.get(name) is str), None)
        if self.task_key is None and self.task_info is None:
            job.notes.append("The store has no text extra or episode info called task, so the task is empty.")
        self.has_flags = REWARD in job.fields or any(block.flags()[0].any() for block in job.blocks([]))
        self.has_timestamps = _timestamps_fit(job, self.fps)

        for name in ("timestamp", "task", *_NUMBERING, *_FLAGS, "next.reward"):
            job.claim(name)
        not_features = {self.task_key, _TIMESTAMP if self.has_timestamps else None}
        self.names = {key: _feature_name(job, key) for key in job.fields if key not in not_features}
        job.columns = [ExportColumn(name, Role.STEP, job.fields[key].dtype) for key, name in self.names.items()]

        depth = job.described("depth")
        self.depth = {key: depth[name_of(key)] for key in self.names if isinstance(depth.get(name_of(key)), dict)}
        self.cameras = [key for key in self.names if _is_camera(job.fields[key])]
        first = next(job.view.blocks(self.cameras, 1, encoded=True, check=False))
        self.videos = {self.names[key] for key in self.cameras if self._may_be_video(key, first.data[key])}

    def _may_be_video(self, key: Key, rows: Any) -> bool:
        if isinstance(rows, Encoded):
            return not rows.codec.startswith("jpeg")
        is_large_enough = min(height_width_channels(rows.shape[1:])[:2]) >= 16  # for the encoder
        return rows.dtype == np.uint16 and "depth_max" in self.depth.get(key, ()) and is_large_enough


def _timestamps_fit(job: ExportJob, fps: float) -> bool:
    """Whether the store has an extra `timestamp` by which LeRobot would find each step's frame."""
    row = job.fields.get(_TIMESTAMP)
    if row is None or row.shape or row.dtype.kind != "f":
        return False
    first = 0
    for block in job.blocks([_TIMESTAMP]):
        for piece in block.pieces():
            expected = (first + np.arange(len(piece))) / fps
            if not (np.abs(piece.data[_TIMESTAMP].astype(np.float32) - expected) < _TIME_TOLERANCE).all():
                return False
            first = first + len(piece) if piece.ends[0] == End.OPEN else 0
    return True


def _feature_name(job: ExportJob, key: Key) -> str:
    row = job.fields[key]
    if row.dtype.kind == "c" or 0 in row.shape or len(row.shape) > _MOST_AXES:
        raise InvalidInput(f"LeRobot cannot hold {name_of(key)}, which is {row.dtype} {row.shape}. Export to npz.")
    if key == REWARD:
        return "next.reward"
    name = ".".join(path_of(key))
    if key == ("observation",):
        name = "observation.image" if _is_camera(row) else "observation.state"
    name = re.sub(r"[{}]", "_", name)
    is_lerobots_own = name in ("timestamp", "task", *_NUMBERING, *_FLAGS)
    given = job.claim(f"source_{name}" if is_lerobots_own else name)
    if given != name:
        job.notes.append(f"{name_of(key)} is written as {given}, because {name} is taken.")
    return given


def _is_text(row: Field) -> bool:
    return row.dtype.kind in "OUS"


def _is_camera(row: Field) -> bool:
    if len(row.shape) not in (2, 3) or row.dtype not in (np.uint8, np.uint16):
        return False
    height, width, channels = height_width_channels(row.shape)
    if channels == 3:
        return row.dtype == np.uint8
    return channels == 1 and min(height, width) >= _SMALLEST_SIDE


class _Dataset:
    def __init__(self, job: ExportJob, plan: _Plan, root: Path, stack: ExitStack):
        self._job = job
        self._plan = plan
        self._root = root
        threads = stack.enter_context(ThreadPoolExecutor(cpu_count()))
        self._of_fields = {key: stack.enter_context(closing(self._feature(key, threads))) for key in plan.names}
        dtypes = dict.fromkeys(_FLAGS if plan.has_flags else (), "bool")
        dtypes |= {"timestamp": "float32"} | dict.fromkeys(_NUMBERING, "int64")
        self._own = {name: Feature(name, Field(np.dtype(dtype), ())) for name, dtype in dtypes.items()}
        self._features = [*self._of_fields.values(), *self._own.values()]
        self._data = stack.enter_context(closing(files.Tables(root, files.DATA_PATH)))
        self._episode_table = stack.enter_context(closing(files.Tables(root, files.EPISODES_PATH)))

        self._tasks: dict[str, int] = {}
        self._episodes: list[dict[str, Any]] = []
        self._steps = 0
        self._episode_start = 0
        self._episode_tasks: dict[str, None] = {}
        self._has_finals = False

    def _feature(self, key: Key, threads: Executor) -> Feature:
        name = self._plan.names[key]
        row = self._job.fields[key]
        depth = self._plan.depth.get(key) if row.dtype == np.uint16 else None
        if name in self._plan.videos:
            return Video(name, row, depth, self._root, self._plan.fps)
        if key in self._plan.cameras:
            return Images(name, row, None if depth and "depth_max" in depth else depth, threads)
        if _is_text(row):
            return Text(name, row)
        names = self._job.described("names").get(name_of(key))
        return Feature(name, row, names if isinstance(names, list) and (len(names),) == (row.shape or (1,)) else None)

    def write(self) -> None:
        for piece, is_last in frames.pieces(self._job, list(self._job.fields)):
            info = piece.infos[0] if piece.infos else {}
            self._add(piece, info, is_last)
            if is_last:
                self._has_finals |= bool(piece.final[0])
                self._end_episode(info)
        self._write_metadata()
        self._add_notes()

    def _add(self, piece: Block, info: Info, is_last: bool) -> None:
        plan = self._plan
        count = len(piece)
        index = self._steps + np.arange(count)
        frame_index = index - self._episode_start
        of_episode = str(info.get(plan.task_info or "", ""))
        of_steps = piece.data[plan.task_key].tolist() if plan.task_key else [""] * count
        tasks = [task or of_episode for task in of_steps]
        for task in dict.fromkeys(tasks):
            self._tasks.setdefault(task, len(self._tasks))
            self._episode_tasks[task] = None
        own = {
            "next.done": (index == index[-1]) & is_last,
            "next.terminated": piece.flags()[0],
            "timestamp": (piece.data[_TIMESTAMP] if plan.has_timestamps else frame_index / plan.fps).astype(np.float32),
            "frame_index": frame_index,
            "episode_index": np.full(count, len(self._episodes)),
            "index": index,
            "task_index": np.array([self._tasks[task] for task in tasks]),
        }
        columns = {feature.name: feature.add(piece.data[key][:count]) for key, feature in self._of_fields.items()}
        columns |= {name: feature.add(own[name]) for name, feature in self._own.items()}
        self._data.add(pa.table({name: column for name, column in columns.items() if column is not None}))
        self._steps += count

    def _end_episode(self, info: Info) -> None:
        length = self._steps - self._episode_start
        row: dict[str, Any] = {
            "episode_index": len(self._episodes),
            "tasks": list(self._episode_tasks),
            "length": length,
            "dataset_from_index": self._episode_start,
            "dataset_to_index": self._steps,
        }
        for prefix, tables in (("data", self._data), ("meta/episodes", self._episode_table)):
            row |= {f"{prefix}/{name}": number for name, number in tables.place.items()}
        for feature in self._features:
            row |= feature.end_episode()
        self._episode_table.add(pa.Table.from_pylist([row]))
        self._episode_table.end_episode()
        self._data.end_episode()
        self._episodes.append({"length": length, "info": info})
        self._episode_start = self._steps
        self._episode_tasks = {}

    def _write_metadata(self) -> None:
        robot_type = self._job.attrs.get("robot_type")
        info = {
            "codebase_version": "v3.0",
            "robot_type": None if robot_type is None else str(robot_type),
            "fps": self._plan.fps,
            "total_episodes": len(self._episodes),
            "total_frames": self._steps,
            "total_tasks": len(self._tasks),
            "splits": {"train": f"0:{len(self._episodes)}"},
            "chunks_size": features.FILES_IN_CHUNK,
            "data_files_size_in_mb": files.DATA_FILE_MB,
            "video_files_size_in_mb": features.VIDEO_FILE_MB,
            "data_path": files.DATA_PATH,
            "video_path": features.VIDEO_PATH if self._plan.videos else None,
            "features": {feature.name: feature.describe() for feature in self._features},
        }
        statistics = {feature.name: feature.statistics() for feature in self._features if not isinstance(feature, Text)}
        (self._root / "meta").mkdir(exist_ok=True)
        files.write_json(self._root / "meta/info.json", info)
        files.write_json(self._root / "meta/stats.json", statistics)
        files.write_json(self._root / OUR_FILE, {"episodes": self._episodes})
        files.write_tasks(self._root, list(self._tasks))

    def _add_notes(self) -> None:
        job = self._job
        job.steps = self._steps
        job.num_episodes = len(self._episodes)
        for feature in self._of_fields.values():
            if isinstance(feature, Images) and feature.has_png:
                advice = " For a video, first convert the store with --codec h264." if feature.size[2] == 3 else ""
                job.notes.append(f"{feature.name} is written as PNG images, which lose nothing and are large.{advice}")
        lost = {
            "final observations": self._has_finals,
            "expert marks": job.survey.has_expert,
            "which episodes were cut": job.survey.cut,
        }
        if any(lost.values()):
            job.notes.append(f"LeRobot has no place for: {', '.join(name for name in lost if lost[name])}.")
