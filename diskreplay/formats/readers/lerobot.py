"""LeRobot datasets, v2 and v3."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import media
from diskreplay.formats.arrays.lazy import BLOCK_BYTES, TEXT, Array, chunks_of, is_real, is_text, row_bytes, window
from diskreplay.formats.arrays.mp4_frames import VideoFile
from diskreplay.formats.arrays.whole_files import json_bytes, refuse_lfs_pointer
from diskreplay.formats.ingest import field_attrs
from diskreplay.formats.ingest.blame import blaming
from diskreplay.formats.ingest.key_roles import FLAGS, map_option, role_of, usual_field
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.readers import lerobot_beside, parquet
from diskreplay.formats.readers.lerobot_metadata import LANGUAGE, SUBTASKS, Episode, Metadata, depth_in, names_in
from diskreplay.formats.readers.lerobot_origin import COLUMNS, FIRST_TASK, SCORES, Origin
from diskreplay.store.meaning import DEPTH, FPS, LABELS, NAMES, UNITS

_NUMBERING = ("index", "frame_index", "task_index")
"""Columns that change when other episodes are added or removed, and say nothing about a step."""


def recognises(path: Path, head: bytes) -> bool:
    return (path / "meta/info.json").is_file() and b'"codebase_version"' in json_bytes(path / "meta/info.json")


def read(path: Path, job: Job) -> Iterator[Table]:
    metadata = Metadata(path)
    _note_attrs(metadata, job)
    unwanted = {side for pair in job.mapping if "skip" in pair for side in pair}
    for name in unwanted.intersection(metadata.of_dtype("video")):
        job.skip(f"{name}: not wanted")
    episodes, cameras = _present(metadata, [name for name in metadata.of_dtype("video") if name not in unwanted], job)
    flags, odd_flags, texts = lerobot_beside.patterns(metadata, episodes, job)
    kept_flags = {name.replace(".", "_") if "." in name else f"source_{name}": name for name in odd_flags}
    scores = list(lerobot_beside.ScoreFile.in_dataset(path, job))
    _keep_for_each_step([*texts, *(name for name in LANGUAGE if name in metadata.features)], job)
    lerobot_beside.remember(metadata, flags, scores, job)
    described = _field_attrs(metadata, kept_flags)
    tasks_change = any(len(episode.get("tasks") or ()) > 1 for episode in episodes)

    with closing(_Videos(metadata, job)) as videos:
        for episode, arrays, language in _rows_by_episode(metadata, episodes, job):
            name = f"episode {episode['episode_index']}"
            with blaming(name, is_file=True):
                tasks = _tasks(metadata, episode, arrays)
                digest = _digest(arrays, tasks)
                times = arrays["timestamp"][:].reshape(-1)
                arrays["timestamp"] = times
                for camera in cameras:
                    arrays[camera], frames_digest = videos.clip(episode, camera, times)
                    digest.update(frames_digest)
                if not job.admit_episode(digest.digest()):
                    continue
                for camera in metadata.of_dtype("image"):
                    arrays.pop(f"{camera}/path", None)
                    arrays[camera] = media.decoded(arrays.pop(f"{camera}/bytes"))
                beside = {extra: arrays[flag] for extra, flag in kept_flags.items()} | language
                for each in scores:
                    beside |= each.of(episode)
            job.text_fields.update(name for name, rows in beside.items() if name.startswith(SCORES) and is_text(rows))
            roles = _roles(metadata, arrays) | {name: name for name in beside}
            arrays |= beside
            arrays["task"] = np.array(tasks, TEXT)
            info = metadata.episode_info(episode)
            info.pop(FIRST_TASK, None)
            if len(set(tasks)) > 1:
                info[FIRST_TASK] = tasks[0]
            depth = {
                name: scale
                for name, scale in described[DEPTH].items()
                if name in arrays and arrays[name].dtype != np.uint8
            }
            yield Table(
                f"LeRobot {metadata.version}",
                arrays,
                roles,
                episode=name,
                done="truncated",
                info=info,
                step_text=["task"] if tasks_change else [],
                field_attrs=described | {DEPTH: depth},
            )


def _note_attrs(metadata: Metadata, job: Job) -> None:
    field_attrs.join({FPS: metadata.fps}, {}, job)
    robot = metadata.info.get("robot_type")
    earlier = (job.store_attrs or {}).get("robot_type", job.attrs.get("robot_type"))
    if robot is not None and earlier is None:
        job.attrs["robot_type"] = robot
    elif robot is not None and robot != earlier:
        job.assume(f"the store's robot_type stays {earlier}, though {metadata.root.name} has {robot}")


def _keep_for_each_step(columns: list[str], job: Job) -> None:
    """Make these texts extras under their own names, unless an earlier import has given the name to episode info."""
    known = Origin.of({**(job.store_attrs or {}), **job.updated_attrs}).features
    for column in columns:
        name = column.replace(".", "/").removeprefix("observation/") if role_of(column) else column
        is_older_store = job.store_attrs is not None and not known and column not in LANGUAGE
        if column not in known and not is_older_store and name != "task":
            job.text_fields.add(name)


def _field_attrs(metadata: Metadata, kept_flags: dict[str, str]) -> dict[str, dict[str, Any]]:
    """`kept_flags` has the column of flags that each of some extras is a copy of."""
    features = metadata.features
    subtasks = metadata.subtasks()
    return {
        NAMES: {name: names for name, feature in features.items() if (names := names_in(feature))},
        DEPTH: {name: scale for name, feature in features.items() if (scale := depth_in(feature))},
        UNITS: metadata.exported.get(UNITS, {}),
        LABELS: metadata.exported.get(LABELS, {}) | ({SUBTASKS: subtasks} if subtasks else {}),
        COLUMNS: {name: name for name in features if role_of(name) not in FLAGS} | kept_flags,
    }


def _present(metadata: Metadata, cameras: list[str], job: Job) -> tuple[list[Episode], list[str]]:
    """Return the episodes and cameras to import. A camera with no video at all goes; so does an episode with a gap."""
    with_rows = [episode for episode in metadata.episodes if metadata.file(episode).is_file()]
    filmed = [name for name in cameras if any(metadata.file(episode, name).is_file() for episode in with_rows)]

    def lacking(episode: Episode, names: list[str]) -> list[Path]:
        files = [metadata.file(episode, camera) for camera in (None, *names)]
        return [file for file in files if not file.is_file()]

    episodes = [episode for episode in with_rows if not lacking(episode, filmed)]
    missing = [f"the videos of {name}" for name in cameras if name not in filmed]
    total = max(len(metadata.episodes), metadata.info.get("total_episodes", 0))
    if len(episodes) < total:
        missing.insert(0, f"the files of {total - len(episodes):,} of its {total:,} episodes")
    if missing and not job.partial:
        first = next((episode for episode in metadata.episodes if lacking(episode, cameras)), None)
        example = ""
        if first is not None:
            file = lacking(first, cameras)[0].relative_to(metadata.root)
            example = f", starting with {file} of episode {first['episode_index']}"
        raise InvalidInput(
            f"it is incomplete: {' and '.join(missing)} are missing{example}. Finish the download, or import what is "
            "there with --partial."
        )
    for what in missing:
        job.skip(f"{what}, which are missing")
    return episodes, filmed


def _rows_by_episode(
    metadata: Metadata, episodes: list[Episode], job: Job
) -> Iterator[tuple[Episode, dict[str, Array], dict[str, Array]]]:
    """Yield each episode with its arrays, and with its columns of language as JSON text."""
    for file, in_file in groupby(episodes, metadata.file):
        found = {name: lerobot_beside.language_in(file, name) for name in LANGUAGE if name in metadata.features}
        language = {name: texts for name, texts in found.items() if texts is not None}
        trial = replace(job, notes={kind: {} for kind in job.notes})  # it is told that language makes no array
        columns = parquet.arrays_in(file, trial)
        for note in trial.notes["skipped"]:
            if note.partition(":")[0] not in language:
                job.skip(note)
        numbers = columns.pop("episode_index")[:].reshape(-1)
        for episode in in_file:
            rows = np.flatnonzero(numbers == episode["episode_index"])
            if len(rows) != episode["length"] or (len(rows) and rows[-1] - rows[0] >= len(rows)):
                raise ValueError(
                    f"{file.name} does not hold the {episode['length']} rows of episode {episode['episode_index']}"
                )
            if len(rows):
                arrays = {name: _part(array, int(rows[0]), len(rows)) for name, array in columns.items()}
                yield episode, arrays, {name: texts[rows].astype(TEXT) for name, texts in language.items()}


def _part(column: Array, first: int, count: int) -> Array:
    """Small parts are read at once, since a column that is read a second time is decoded from its file's start."""
    is_small = column.dtype.kind != "O" and count * row_bytes(column) <= BLOCK_BYTES
    return column[first : first + count] if is_small else window(column, first, first + count)


def _tasks(metadata: Metadata, episode: Episode, arrays: dict[str, Array]) -> list[str]:
    """Return each row's task, or all that the episode lists if the rows do not say."""
    if "task_index" not in arrays or not metadata.tasks:
        return ["; ".join(episode.get("tasks") or [])] * episode["length"]
    return [metadata.tasks[number] for number in arrays["task_index"][:].reshape(-1).tolist()]


def _digest(arrays: dict[str, Array], tasks: list[str]) -> xxhash.xxh3_128:
    """Start the digest by which an episode is known again after its dataset has grown."""
    digest = xxhash.xxh3_128("\0".join(tasks).encode(errors="replace"))
    for name in sorted(set(arrays) - set(_NUMBERING)):
        digest.update(name.encode())
        if is_real(arrays[name]):
            for chunk in chunks_of(arrays[name]):
                digest.update(chunk.tobytes())
        elif name.endswith("/bytes"):  # Images are known by the first, which spares reading the column twice.
            digest.update(arrays[name][:1][0] or b"")
    return digest


def _roles(metadata: Metadata, arrays: dict[str, Array]) -> dict[str, str]:
    """Cameras are observations whatever they are called. With openpi's names, `image` joins `state`."""
    roles = dict.fromkeys(_NUMBERING, "skip")
    cameras = [name for name in (*metadata.of_dtype("video"), *metadata.of_dtype("image")) if name in arrays]
    unnamed = [name for name in cameras if role_of(name) is None]
    for name in arrays if unnamed else ():
        if name in unnamed or usual_field(name) == "observation":
            roles[name] = f"observation/{name.replace('.', '/')}"
        elif role_of(name) == "observation":
            roles[name] = str(usual_field(name))
    for name in arrays:
        # Elsewhere "observation.s" would be read as "observations", and "observation.2" as the next observation.
        if name.startswith("observation.") and usual_field(name) in ("observation", "next_observation"):
            roles[name] = name.replace(".", "/")
    return roles


class _Videos:
    """Keeps each camera's current file open, since in v3 one file has many episodes."""

    def __init__(self, metadata: Metadata, job: Job):
        self._metadata = metadata
        self._job = job
        self._open: dict[str, VideoFile] = {}
        self._trials: dict[object, bool] = {}
        self._starts: dict[str, set[tuple[Path, int]]] = {}

    def close(self) -> None:
        for video in self._open.values():
            video.close()

    def clip(self, episode: Episode, camera: str, times: np.ndarray) -> tuple[Array, bytes]:
        """Return a camera's frames for an episode's rows, and a digest of them."""
        if not np.isfinite(times).all() or (np.diff(times) < 0).any():
            raise InvalidInput("its timestamps do not rise, so its rows cannot be matched to frames. Correct them.")
        video = self._video(episode, camera)
        fps = self._metadata.fps
        start = episode.get(f"videos/{camera}/from_timestamp", 0)
        stop = episode.get(f"videos/{camera}/to_timestamp")
        frames = video.frame_count if self._metadata.version.startswith("v2.") else 0
        if stop is not None:
            frames = round((stop - start) * fps)
            # Some writers give the time of the last frame, not the time after it. Then no episode starts there.
            if frames == len(times) - 1 and (video.path, round(stop * fps)) not in self._first_frames(camera):
                frames += 1
        if frames == len(times):  # a row has its own frame, whenever the two were taken
            return video.clip(start + np.arange(frames) / fps, fps)
        if frames or stop is not None:
            self._check_count(frames, times, camera)
        return video.clip(start + times.astype(float), fps)

    def _first_frames(self, camera: str) -> set[tuple[Path, int]]:
        """Return the file and the frame at which each episode starts."""
        if camera not in self._starts:
            metadata = self._metadata
            self._starts[camera] = {
                (
                    metadata.file(episode, camera),
                    round(episode.get(f"videos/{camera}/from_timestamp", 0) * metadata.fps),
                )
                for episode in metadata.episodes
            }
        return self._starts[camera]

    def _video(self, episode: Episode, camera: str) -> VideoFile:
        path = self._metadata.file(episode, camera)
        if camera in self._open and self._open[camera].path != path:
            self._open.pop(camera).close()
        if camera not in self._open:
            refuse_lfs_pointer(path)
            is_depth = depth_in(self._metadata.features[camera]) is not None
            self._open[camera] = VideoFile(path, is_depth=is_depth, trials=self._trials)
        return self._open[camera]

    def _check_count(self, frames: int, times: np.ndarray, camera: str) -> None:
        """A row past the episode's last frame would get the next episode's first."""
        counts = f"it has {len(times):,} rows, and {frames:,} frames of {camera}"
        needed = round(float(times[-1]) * self._metadata.fps) + 1
        if frames < needed:
            raise InvalidInput(
                f"{counts}, which end before its last row. Download the dataset again, or leave that camera out: "
                f"{map_option('skip', camera)}."
            )
        if not self._job.partial:
            raise InvalidInput(f"{counts}. If its timestamps say which frames belong to its rows, pass --partial.")
        self._job.skip(f"the frames of {camera} that no row's timestamp points to")
