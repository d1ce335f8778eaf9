"""What LeRobot says about frames and episodes beside their values: tasks, language, scores and episode columns."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import Block
from diskreplay.errors import InvalidInput
from diskreplay.formats.readers.lerobot_metadata import is_episode_bookkeeping
from diskreplay.formats.readers.lerobot_origin import (
    FIRST_TASK,
    IMPORTED_LENGTH,
    IS_SCORED,
    SCORE_NUMBERING,
    SCORES,
    SPLIT,
)
from diskreplay.formats.writers.job import ExportJob, as_valid_utf8
from diskreplay.formats.writers.lerobot.features import Text
from diskreplay.formats.writers.lerobot.layouts import pa, pq
from diskreplay.formats.writers.lerobot.outline import TIME_TOLERANCE, DatasetPlan, PlannedEpisode
from diskreplay.storage.manifest import Field
from diskreplay.text import counted
from diskreplay.tree import Key

_SCORED_DATASET = b"lerobot.scores.dataset"
_NOT_COLUMNS = (SPLIT, FIRST_TASK, IMPORTED_LENGTH, "source_file")


class Tasks:
    """Numbers the tasks in the order in which they first appear."""

    def __init__(self, plan: DatasetPlan):
        self._plan = plan
        self.numbers: dict[str, int] = {}
        self.corrected_episodes = 0
        self._of_episode: dict[str, None] = {}
        self._corrected: str | None = None

    def of_steps(self, piece: Block, episode: PlannedEpisode) -> np.ndarray:
        """An import keeps a task that changes as `step_task`, and its first value as info, which users correct."""
        plan = self._plan
        labelled = str(episode.info.get(plan.task_info or "", ""))
        tasks = piece.data[plan.task_key].tolist() if plan.task_key else [""] * len(piece)
        if not self._of_episode:
            first = str(episode.info.get(FIRST_TASK, tasks[0]))
            is_corrected = plan.task_key == (f"step_{plan.task_info}",) and bool(first) and labelled not in ("", first)
            self._corrected = first if is_corrected else None
            self.corrected_episodes += is_corrected
        tasks = [labelled if task in ("", self._corrected) else task for task in tasks]
        for task in dict.fromkeys(tasks):
            self.numbers.setdefault(task, len(self.numbers))
            self._of_episode[task] = None
        return np.array([self.numbers[task] for task in tasks])

    def end_episode(self) -> list[str]:
        tasks, self._of_episode = self._of_episode, {}
        return list(tasks)


class Language(Text):
    """A list of messages in each row, which a store keeps as JSON. Those that have a time hold from then on."""

    def __init__(self, name: str, row: Field, plan: DatasetPlan, stored_fps: float | None, as_text: bool):
        super().__init__(name, row)
        self._plan = plan
        self._stretch = (stored_fps or plan.fps) / plan.fps
        self._as_text = as_text
        self._episode = 0
        self._left_out: set[tuple[int, str]] = set()

        def text(name: str, nullable: bool = True) -> Any:
            return pa.field(name, pa.string(), nullable)

        time = [pa.field("timestamp", pa.float32(), False)] if name == "language_persistent" else []
        parts = [text("role", False), text("content"), text("style"), *time, text("camera")]
        self._type = pa.list_(pa.struct([*parts, pa.field("tool_calls", pa.list_(pa.string()))]))

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({} if self._as_text else {"dtype": "language"})

    def add(self, rows: Any) -> Any:
        texts = rows.tolist()
        try:
            messages = {text: self._in_new_times(json.loads(text or "[]")) for text in set(texts)}
            if self._as_text:
                return pa.array([json.dumps(messages[text]) for text in texts], pa.string())
            return pa.array([messages[text] for text in texts], self._type)
        except (ValueError, TypeError, AttributeError) as error:
            raise InvalidInput(
                f"{self.name} has a text that is not a JSON list of messages ({error}). Correct it with store.update, "
                "or rename the field to export it as plain text."
            ) from error

    def end_episode(self) -> dict[str, Any]:
        self._episode += 1
        return {}

    def notes(self) -> list[str]:
        notes = [f"{self.name} is written as JSON text, since v2.1 has no type for it."] if self._as_text else []
        if self._left_out:
            messages = counted(len(self._left_out), "message")
            notes.append(f"Left out of {self.name}: {messages} about steps that the episodes do not have.")
        return notes

    def _in_new_times(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        episode = self._plan.episodes[self._episode]
        fps = self._plan.fps
        end = episode.length / fps - TIME_TOLERANCE if episode.is_shortened else np.inf
        timed = [message for message in messages if message.get("timestamp") is not None]

        def time_of(message: dict[str, Any]) -> float:
            time = (message["timestamp"] - episode.start_time) * self._stretch
            of_frame = round(time * fps) / fps
            is_moved = episode.start_time or self._stretch != 1
            return float(of_frame if is_moved and abs(time - of_frame) < TIME_TOLERANCE else time)

        def is_replaced_at_start(message: dict[str, Any]) -> bool:
            alike = [each for each in timed if all(each.get(name) == message.get(name) for name in ("style", "role"))]
            return any(time_of(message) < time_of(each) <= 0 for each in alike)

        kept = []
        for message in messages:
            if message.get("timestamp") is None:
                kept.append(message)
            elif time_of(message) > end or is_replaced_at_start(message):
                self._left_out.add((self._episode, json.dumps(message)))
            else:
                kept.append(message | {"timestamp": max(0.0, time_of(message))})
        return kept


class Scores:
    """One file of `scores/`, whose rows point at the frames by their new numbers."""

    def __init__(self, name: str, keys: Mapping[str, Key], plan: DatasetPlan, root: Path):
        self.path = root / SCORES / f"{name}.parquet"
        self._keys = keys
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(plan.origin.scores[name])))
        metadata = dict(schema.metadata or {})
        if _SCORED_DATASET in metadata:
            totals = {"total_episodes": len(plan.episodes), "total_frames": sum(each.length for each in plan.episodes)}
            dataset = json.loads(metadata[_SCORED_DATASET]) | totals
            metadata[_SCORED_DATASET] = json.dumps(dataset, sort_keys=True, separators=(",", ":")).encode()
        self._schema = pa.schema([each for each in schema if each.name in (*SCORE_NUMBERING, *keys)], metadata)
        self.path.parent.mkdir(exist_ok=True)
        self._writer = pq.ParquetWriter(self.path, self._schema)

    def add(self, piece: Block, numbering: Mapping[str, np.ndarray]) -> None:
        is_scored = piece.data[self._keys[IS_SCORED]].astype(bool)
        columns = []
        for field in self._schema:
            values = (numbering[field.name] if field.name in numbering else piece.data[self._keys[field.name]])[
                is_scored
            ]
            is_json = values.dtype.kind in "OU"
            columns.append(pa.array([json.loads(text or "null") for text in values] if is_json else values, field.type))
        if is_scored.any():
            self._writer.write_table(pa.table(columns, schema=self._schema))

    def close(self) -> None:
        self._writer.close()


def episode_columns(job: ExportJob, plan: DatasetPlan) -> dict[str, list[Any]]:
    """Return episode info as further columns of the table of episodes, with None where an episode lacks it."""
    elsewhere = (*_NOT_COLUMNS, plan.task_info, *plan.info_columns.values())
    columns = {}
    for key in job.survey.info_types:
        # An import puts "source_" before a name that the store has another use for.
        name = key.removeprefix("source_") if key.removeprefix("source_") in plan.origin.episode_columns else key
        if key in elsewhere or is_episode_bookkeeping(name) or as_valid_utf8(name) != name:
            continue
        values = [episode.info.get(key) for episode in plan.episodes]
        if plan.origin.episode_columns.get(name) == "nested":
            trimmed = [episode.is_shortened for episode in plan.episodes]
            if any(trimmed):
                episodes = counted(sum(trimmed), "episode")
                job.notes.append(f"{name} is left out for {episodes} that lost steps, since it may point at frames.")
            values = [None if is_trimmed else _parsed(value) for value, is_trimmed in zip(values, trimmed, strict=True)]
        columns[name] = [as_valid_utf8(value) if isinstance(value, str) else value for value in values]
    return columns


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return None
