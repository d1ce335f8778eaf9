"""What has to be known before the first row is written: each field's column, the tasks, the times and the splits."""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from diskreplay.block import End, Info
from diskreplay.errors import InvalidInput
from diskreplay.formats.readers.lerobot_origin import COLUMNS, IMPORTED_LENGTH, IS_SCORED, SCORES, SPLIT, Origin
from diskreplay.formats.writers import frames
from diskreplay.formats.writers.columns import ExportColumn, Role
from diskreplay.formats.writers.job import ExportJob, path_of
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.images import height_width_channels
from diskreplay.storage.manifest import Field
from diskreplay.store.schema import REWARD
from diskreplay.tree import Key, name_of

TIMESTAMP = ("timestamp",)
NUMBERING = ("frame_index", "episode_index", "index", "task_index")
TIME_TOLERANCE = 1e-4
"""How far LeRobot lets a row's timestamp be from its frame's."""
_FLAGS = {"next.done": "last", "next.terminated": "terminated"}
_TASK_NAMES = ("task", "language_instruction", "natural_language_instruction", "instruction")
"""A step's task is the first of these that is a text extra, with or without "step_" before it, or else episode info."""
_SMALLEST_SIDE = 8
_MOST_AXES = 5


@dataclass
class PlannedEpisode:
    info: Info
    length: int = 0
    start_time: float = 0.0
    """Its first step's time in the dataset that it was imported from. It is above 0 after a trim."""
    has_times: bool = False
    """Whether its extra `timestamp` can be written as it is."""

    @property
    def is_shortened(self) -> bool:
        return self.info.get(IMPORTED_LENGTH, self.length) != self.length


class DatasetPlan:
    """Making one puts the job's episodes in the order in which they are written.

    Attributes:
        names: The column of each field that becomes a feature.
        info_columns: The text columns that were imported as episode info, each with its key there.
        flags: As for `Origin`.
        scores: For each file of scores, the field of each of its columns.
        videos: The names of the cameras that become videos.
    """

    def __init__(self, job: ExportJob, has_depth_images: bool):
        self.origin = Origin.of(job.attrs)
        self.fps = frames.frame_rate(job)
        self.splits = _order_by_split(job)
        self._find_task(job)
        self.episodes: list[PlannedEpisode] = []
        times_fit, terminates = self._survey(job)

        columns = {name: column for name, column in job.described(COLUMNS).items() if isinstance(column, str)}
        self.flags = dict(self.origin.flags)
        if (terminates and self.origin.done != "terminated") or (REWARD in job.fields and not self.origin.features):
            is_said = "terminated" in self.flags.values()
            self.flags |= {name: kind for name, kind in _FLAGS.items() if name not in self.flags and not is_said}
        self.scores = {
            name: {str(key[2]): key for key in job.fields if key[:2] == (SCORES, name) and len(key) == 3}
            for name in self.origin.scores
            if (SCORES, name, IS_SCORED) in job.fields and path_of((name,)) == [name]
        }
        elsewhere: set[Key | None] = {self.task_key, TIMESTAMP if times_fit else None}
        elsewhere.update(key for keys in self.scores.values() for key in keys.values())
        self._name_columns(job, [key for key in job.fields if key not in elsewhere], columns)
        job.columns = [ExportColumn(name, Role.STEP, job.fields[key].dtype) for key, name in self.names.items()]

        self.depth = {key: depth for key in self.names if (depth := job.meaning.depth(key)) is not None}
        cameras = [key for key in self.names if _is_camera(job.fields[key], key in self.depth)]
        self.cameras = [key for key in cameras if has_depth_images or job.fields[key].dtype == np.uint8]
        first = next(job.view.blocks(self.cameras, 1, encoded=True, check=False))
        self.videos = {self.names[key] for key in self.cameras if self._may_be_video(key, first.data[key])}

    def _find_task(self, job: ExportJob) -> None:
        texts = [key for key, row in job.fields.items() if is_text(row)]
        task_keys = [(prefix + name,) for name in _TASK_NAMES for prefix in ("", "step_")]
        self.task_key = next((key for key in task_keys if key in texts), None)
        self.task_info = next((name for name in _TASK_NAMES if job.survey.info_types.get(name) is str), None)
        if self.task_key is None and self.task_info is None:
            job.notes.append("The store has no text extra or episode info called task, so the task is empty.")

    def _survey(self, job: ExportJob) -> tuple[bool, bool]:
        """List the episodes. Return whether the extra `timestamp` only counts frames, and whether a step terminates."""
        row = job.fields.get(TIMESTAMP)
        has_times = times_fit = row is not None and not row.shape and row.dtype.kind == "f"
        terminates = False
        goes_on = False
        for block in job.blocks([TIMESTAMP] if has_times else []):
            terminates |= bool(block.flags()[0].any())
            for piece in block.pieces():
                if not goes_on:
                    self.episodes.append(PlannedEpisode(piece.infos[0] if piece.infos else {}, has_times=has_times))
                episode = self.episodes[-1]
                if has_times:
                    times_fit &= self._follow_times(episode, piece.data[TIMESTAMP].astype(np.float64))
                episode.length += len(piece)
                goes_on = piece.ends[0] == End.OPEN
        return times_fit, terminates

    def _follow_times(self, episode: PlannedEpisode, times: np.ndarray) -> bool:
        """Whether these next times of an episode say no more than the frames' numbers do."""
        if not episode.length and "episode_index" in episode.info and np.isfinite(times[0]):
            episode.start_time = float(times[0])
        expected = episode.start_time + (episode.length + np.arange(len(times))) / self.fps
        fit = bool((np.abs(times - expected) < TIME_TOLERANCE).all())
        episode.has_times &= fit and not episode.start_time
        return fit or not times.any()  # steps that were merged in without the extra have zeros

    def _name_columns(self, job: ExportJob, keys: list[Key], imported: dict[str, str]) -> None:
        """A field that was imported, and has not been renamed since, gets its own column's name back."""
        self.names: dict[Key, str] = {}
        self.info_columns: dict[str, str] = {}
        by_name = {name_of(key): key for key in keys}
        own = {"timestamp", "task", *NUMBERING}
        for name, column in imported.items():
            if column in (*own, *self.names.values()) or column not in self.origin.features or set(column) & set("/{}"):
                continue
            is_string = self.origin.features[column].get("dtype") == "string"
            text_name = name.removeprefix("observation/")
            spellings = [name, text_name, f"step_{text_name}"] if is_string else [name]
            key = next((by_name[each] for each in spellings if each in by_name), None)
            if key is not None and key not in self.names:
                self.names[key] = job.claim(column)
                self.flags.pop(column, None)
            elif is_string and job.survey.info_types.get(text_name) is str:
                self.info_columns[job.claim(column)] = text_name
        own.update(self.flags)
        for name in (*own, "next.reward"):
            job.claim(name)
        self.names = {key: self.names.get(key) or _usual_name(job, key, own) for key in keys}
        for key in keys:
            row = job.fields[key]
            if row.dtype.kind == "c" or 0 in row.shape or len(row.shape) > _MOST_AXES:
                raise InvalidInput(
                    f"LeRobot cannot hold {name_of(key)}, which is {row.dtype} {row.shape}. Export to npz."
                )

    def _may_be_video(self, key: Key, rows: Any) -> bool:
        if isinstance(rows, Encoded):
            return not rows.codec.startswith("jpeg")
        is_large_enough = min(height_width_channels(rows.shape[1:])[:2]) >= 16  # for the encoder
        return rows.dtype == np.uint16 and "depth_max" in self.depth.get(key, ()) and is_large_enough


def is_text(row: Field) -> bool:
    return row.dtype.kind in "OUS"


def _order_by_split(job: ExportJob) -> dict[str, str]:
    """Return the range of episodes of each split. LeRobot has no other way to say which they are."""
    if job.survey.info_types.get(SPLIT) is not str:
        return {"train": f"0:{job.num_episodes}"}
    index = job.view.episodes.columns(["id", SPLIT])
    splits = [split or "train" for split in index[SPLIT].tolist()]
    ranks = {split: rank for rank, split in enumerate(dict.fromkeys(splits))}
    order = np.argsort([ranks[split] for split in splits], kind="stable")
    if (np.diff(order) < 0).any():
        job.view = job.view.select_ids(index["id"][order])
        job.notes.append("The episodes are written split by split, since LeRobot knows a split as a range of them.")
    ranges = {}
    for split, numbered in groupby(enumerate(order.tolist()), lambda each: splits[each[1]]):
        numbers = [number for number, _ in numbered]
        ranges[split] = f"{numbers[0]}:{numbers[-1] + 1}"
    return ranges


def _usual_name(job: ExportJob, key: Key, taken: set[str]) -> str:
    if key == REWARD:
        return "next.reward"
    name = ".".join(path_of(key))
    if key == ("observation",):
        is_depth = job.meaning.depth(key) is not None
        name = "observation.image" if _is_camera(job.fields[key], is_depth) else "observation.state"
    name = re.sub(r"[{}]", "_", name)
    given = job.claim(f"source_{name}" if name in (*taken, *_FLAGS) else name)
    if given != name:
        job.notes.append(f"{name_of(key)} is written as {given}, because {name} is taken.")
    return given


def _is_camera(row: Field, is_depth: bool) -> bool:
    dtypes = (np.uint8, np.uint16, np.float32) if is_depth else (np.uint8, np.uint16)
    if len(row.shape) not in (2, 3) or row.dtype not in dtypes:
        return False
    height, width, channels = height_width_channels(row.shape)
    if channels == 3:
        return row.dtype == np.uint8
    return channels == 1 and (is_depth or min(height, width) >= _SMALLEST_SIDE)
