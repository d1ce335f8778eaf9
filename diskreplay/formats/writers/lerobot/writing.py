"""Write the dataset episode by episode."""

import shutil
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from os import cpu_count
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import Block
from diskreplay.errors import StorageError
from diskreplay.formats.readers.lerobot_metadata import LANGUAGE, OUR_FILE, OWN_FOLDERS
from diskreplay.formats.readers.lerobot_origin import FIRST_TASK, IMPORTED_LENGTH
from diskreplay.formats.writers import frames
from diskreplay.formats.writers.job import ExportJob, as_valid_utf8
from diskreplay.formats.writers.lerobot import layouts, side_files
from diskreplay.formats.writers.lerobot.annotations import Language, Scores, Tasks, episode_columns
from diskreplay.formats.writers.lerobot.features import (
    Distances,
    DoesNotFit,
    Feature,
    Images,
    LinkedImages,
    Text,
    Video,
)
from diskreplay.formats.writers.lerobot.link import Link
from diskreplay.formats.writers.lerobot.outline import NUMBERING, TIMESTAMP, DatasetPlan, is_text
from diskreplay.storage.manifest import Field
from diskreplay.store.meaning import LABELS, SPACES, UNITS, Meaning
from diskreplay.store.schema import STRINGS
from diskreplay.text import counted
from diskreplay.tree import Key


def write(job: ExportJob, path: Path) -> None:
    _write(job, path, layouts.Version3)


def write_link(job: ExportJob, path: Path) -> None:
    _write(job, path, Link)


def write_v2(job: ExportJob, path: Path) -> None:
    _write(job, path, layouts.Version2)


def _write(job: ExportJob, path: Path, version: type[layouts.FolderLayout]) -> None:
    plan = DatasetPlan(job, has_depth_images=version is not layouts.Version2)
    columns = episode_columns(job, plan)
    while True:
        path.mkdir()
        try:
            with ExitStack() as stack:
                layout = Link(job, plan, path, columns) if version is Link else version(path, columns)
                stack.enter_context(closing(layout))
                _DatasetWriter(job, plan, layout, stack).write()
            return
        except DoesNotFit as error:  # It is rare, so it is cheaper to start again than to read everything beforehand.
            plan.videos.remove(error.feature.name)
            job.notes.append(
                f"The frames of {error.feature.name} do not make one video as they are: they are padded, have "
                "gaps or are of several codecs."
            )
            shutil.rmtree(path)


class _DatasetWriter:
    def __init__(self, job: ExportJob, plan: DatasetPlan, layout: layouts.FolderLayout, stack: ExitStack):
        self._job = job
        self._plan = plan
        self._layout = layout
        threads = stack.enter_context(ThreadPoolExecutor(cpu_count()))
        self._of_fields = {key: stack.enter_context(closing(self._feature(key, threads))) for key in plan.names}
        self._of_info = {key: Text(name, Field(STRINGS, ())) for name, key in plan.info_columns.items()}
        dtypes = {name: plan.origin.features.get(name, {}).get("dtype", "bool") for name in plan.flags}
        dtypes |= {"timestamp": "float32"} | dict.fromkeys(NUMBERING, "int64")
        self._own = {name: Feature(name, Field(np.dtype(dtype), ())) for name, dtype in dtypes.items()}
        self._features = [*self._of_fields.values(), *self._of_info.values(), *self._own.values()]
        self._described = {feature.name: feature.describe() for feature in self._features}
        self._scores = [
            stack.enter_context(closing(Scores(name, keys, plan, layout.root))) for name, keys in plan.scores.items()
        ]
        self._tasks = Tasks(plan)
        self._episode = 0
        self._steps = 0
        self._episode_start = 0
        self._has_finals = False

    def _feature(self, key: Key, threads: Executor) -> Feature:
        plan = self._plan
        name = plan.names[key]
        row = self._job.fields[key]
        depth = plan.depth.get(key) if row.dtype != np.uint8 else None
        if name in plan.videos:
            return Video(name, row, depth, plan.fps, self._layout)
        if key in plan.cameras and isinstance(self._layout, Link):
            return LinkedImages(name, row, depth)
        if key in plan.cameras:
            return Images(name, row, depth, threads)
        if depth:
            return Distances(name, row, depth)
        if is_text(row) and name in LANGUAGE:
            stored_fps = Meaning(self._job.view.attrs, {}).fps
            return Language(name, row, plan, stored_fps, as_text=isinstance(self._layout, layouts.Version2))
        return Text(name, row) if is_text(row) else Feature(name, row, self._job.meaning.names(key))

    def write(self) -> None:
        for piece, is_last in frames.pieces(self._job, list(self._job.fields)):
            self._add(piece, is_last)
            if is_last:
                self._has_finals |= bool(piece.final[0])
                self._end_episode()
        if self._episode < len(self._plan.episodes):
            raise self._changed()
        self._write_metadata()
        self._add_notes()

    def _add(self, piece: Block, is_last: bool) -> None:
        plan = self._plan
        count = len(piece)
        episode = plan.episodes[self._episode]
        index = self._steps + np.arange(count)
        frame_index = index - self._episode_start
        flags = {
            "first": frame_index == 0,
            "last": (index == index[-1]) & is_last,
            "never": np.zeros(count, bool),
            "terminated": piece.flags()[0],
        }
        own = {name: flags[kind] for name, kind in plan.flags.items()} | {
            "timestamp": piece.data[TIMESTAMP] if episode.has_times else frame_index / plan.fps,
            "frame_index": frame_index,
            "episode_index": np.full(count, self._episode),
            "index": index,
            "task_index": self._tasks.of_steps(piece, episode),
        }
        columns = {feature.name: feature.add(piece.data[key][:count]) for key, feature in self._of_fields.items()}
        for key, text in self._of_info.items():
            columns[text.name] = text.add(np.array([as_valid_utf8(str(episode.info.get(key, "")))] * count, object))
        columns |= {name: feature.add(own[name].astype(feature.row.dtype)) for name, feature in self._own.items()}
        self._layout.add_rows({name: rows for name, rows in columns.items() if rows is not None}, self._described)
        for scores in self._scores:
            scores.add(piece, own)
        self._steps += count

    def _end_episode(self) -> None:
        """An episode that is being recorded may have grown since it was planned."""
        length = self._steps - self._episode_start
        episode = self._plan.episodes[self._episode]
        if length < episode.length:
            raise self._changed()
        episode.length = length
        row = {"episode_index": self._episode, "tasks": self._tasks.end_episode(), "length": length}
        places = {name: value for feature in self._features for name, value in feature.end_episode().items()}
        statistics = {feature.name: found for feature in self._features if (found := feature.statistics_of_episode())}
        self._layout.end_episode(row, self._episode_start, places, statistics)
        self._episode += 1
        self._episode_start = self._steps

    def _changed(self) -> StorageError:
        return StorageError(
            f"{self._job.view.path}: steps were evicted or deleted while they were being read. "
            "Pause the writers, or choose newer episodes."
        )

    def _write_metadata(self) -> None:
        job = self._job
        plan = self._plan
        root = self._layout.root
        robot_type = job.attrs.get("robot_type")
        described = {
            feature.name: feature.describe_as(plan.origin.features.get(feature.name)) for feature in self._features
        }
        in_order = [name for name in plan.origin.features if name in described]
        features = {name: described[name] for name in in_order} | described
        info = {
            "robot_type": None if robot_type is None else str(robot_type),
            "fps": plan.fps,
            "total_episodes": len(plan.episodes),
            "total_frames": self._steps,
            "total_tasks": len(self._tasks.numbers),
            "splits": plan.splits,
            "features": features,
        }
        statistics = {feature.name: found for feature in self._features if (found := feature.statistics())}
        self._layout.finish(plan.origin.info | info, statistics, list(self._tasks.numbers))
        side_files.write(job, plan, features, root, wants_modality=isinstance(self._layout, layouts.Version2))

        ours: dict[str, Any] = {"episodes": []}
        nested = [name for name, kind in plan.origin.episode_columns.items() if kind == "nested"]
        for episode in plan.episodes:
            stale = [IMPORTED_LENGTH, *nested] if episode.is_shortened else []
            kept = {name: value for name, value in episode.info.items() if name not in (FIRST_TASK, *stale)}
            ours["episodes"].append({"length": episode.length, "info": kept})
        for attribute, read in (UNITS, job.meaning.units), (LABELS, job.meaning.labels):
            ours[attribute] = {name: value for key, name in plan.names.items() if (value := read(key))}
        beside = [path for top in root.iterdir() if top.name not in OWN_FOLDERS for path in (top, *top.rglob("*"))]
        ours["files"] = [path.relative_to(root).as_posix() for path in beside]
        layouts.write_json(root / OUR_FILE, ours)

    def _add_notes(self) -> None:
        job = self._job
        job.steps = self._steps
        job.num_episodes = self._episode
        for feature in self._of_fields.values():
            job.notes += feature.notes()
        if self._tasks.corrected_episodes:
            episodes = counted(self._tasks.corrected_episodes, "episode")
            job.notes.append(f"The task of {episodes} is the one in their info, which differs from their steps'.")
        lost = {
            "final observations": self._has_finals,
            "expert marks": job.survey.has_expert,
            "which episodes were cut": job.survey.cut,
            "Gymnasium spaces": any(map(job.meaning.spaces, SPACES)),
        }
        if any(lost.values()):
            job.notes.append(f"LeRobot has no place for: {', '.join(name for name in lost if lost[name])}.")
