"""What a LeRobot dataset has beside its arrays: language, scores, irregular flags, changing texts and other files."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.formats.arrays.arrow_columns import is_list
from diskreplay.formats.arrays.lazy import TEXT
from diskreplay.formats.arrays.whole_files import refuse_lfs_pointer
from diskreplay.formats.ingest.key_roles import FLAGS, role_of
from diskreplay.formats.ingest.table import Job
from diskreplay.formats.readers.lerobot_metadata import LANGUAGE, OWN_FILES, SUBTASKS_FILE, Episode, Metadata
from diskreplay.formats.readers.lerobot_origin import (
    IS_SCORED,
    ORIGIN,
    SCORE_NUMBERING,
    SCORES,
    Origin,
    as_base64,
    digest_of,
)
from diskreplay.optional import require

MOST_SIDE_BYTES = 1 << 20
"""Side files are kept in an attribute, and those are written again at every commit."""
_LANGUAGE_ROWS = 256


def patterns(metadata: Metadata, episodes: Sequence[Episode], job: Job) -> tuple[dict[str, str], list[str], list[str]]:
    """Read the columns of flags and of text through, since every episode must get the same fields.

    Returns:
        The flags that follow from the ends, as for `Origin`; the other flags; and the texts that change in an episode.
    """
    texts = [name for name in metadata.of_dtype("string") if name not in LANGUAGE]
    flags = [name for name in metadata.features if role_of(name) in FLAGS and name not in texts]
    flags = [name for name in flags if not job.mentions(name)]
    kinds = {name: ["last", "first", "never"] for name in flags}
    changing = set()
    missing = set()
    for file in dict.fromkeys(map(metadata.file, episodes)) if flags or texts else ():
        with _opened(file) as opened:
            names = [name for name in (*flags, *texts) if name in opened.schema_arrow.names]
            table = opened.read(["episode_index", *names])
        missing.update(set(flags) - set(names))
        starts = np.diff(_flat(table["episode_index"]), prepend=-1) != 0
        where = {"first": starts, "last": np.roll(starts, -1), "never": np.zeros_like(starts)}
        for name in names:
            values = _flat(table[name])
            if name in flags:
                kinds[name] = [kind for kind in kinds[name] if np.array_equal(values, where[kind])]
            elif len(values) == len(starts) and (values[1:] != values[:-1])[~starts[1:]].any():
                changing.add(name)
    kinds |= {name: ["terminated"] for name in flags if role_of(name) == "terminated" and not job.done}
    regular = {name: kinds[name][0] for name in flags if kinds[name] and name not in missing}
    return regular, [name for name in flags if name not in (*regular, *missing)], sorted(changing)


def language_in(file: Path, name: str) -> np.ndarray | None:
    """Return each row's messages as JSON, which they already are in our own v2.1. Like rows share a string."""
    texts: list[str] = []
    previous: Any = []
    text = ""
    with _opened(file) as opened:
        if name not in opened.schema_arrow.names:
            return None
        for batch in opened.iter_batches(_LANGUAGE_ROWS, columns=[name]):
            for messages in batch.column(0).to_pylist():
                if messages != previous:
                    previous = messages
                    text = messages if isinstance(messages, str) else json.dumps(messages, ensure_ascii=False)
                    text = "" if text in ("[]", "null") else text
                texts.append(text)
    return np.array(texts, object)


class ScoreFile:
    """One file of `scores/`. It has a row for each frame that was scored."""

    def __init__(self, path: Path):
        self.name = path.stem
        self._path = path
        with _opened(path) as opened:
            self.schema = opened.schema_arrow
            self._groups_of: dict[int, list[int]] = {}
            self._has_nulls: set[str] = set()
            for group in range(opened.num_row_groups):
                table = opened.read_row_group(group)
                for episode in np.unique(table["episode_index"]).tolist():
                    self._groups_of.setdefault(episode, []).append(group)
                self._has_nulls.update(name for name in table.column_names if table[name].null_count)
        self._group = lru_cache(1)(partial(_row_group, path, opened.metadata))

    @staticmethod
    def in_dataset(root: Path, job: Job) -> Iterator["ScoreFile"]:
        for path in sorted(root.glob(f"{SCORES}/[!.]*.parquet")):
            with _opened(path) as opened:
                names = opened.schema_arrow.names
            if {"episode_index", "frame_index"} <= set(names) and not any(
                "/" in name or name == IS_SCORED for name in names
            ):
                yield ScoreFile(path)
            else:
                job.skip(f"{SCORES}/{path.name}: its columns are not those of a file of scores")

    def of(self, episode: Episode) -> dict[str, np.ndarray]:
        """Return an episode's extras by their names. A column that is not plain numbers is JSON text."""
        pa = require("pyarrow", "parquet")
        number = episode["episode_index"]
        table = pa.concat_tables([self.schema.empty_table(), *map(self._group, self._groups_of.get(number, ()))])
        table = table.filter(table["episode_index"].to_numpy() == number)
        frames = table["frame_index"].to_numpy()
        if len(frames) and not 0 <= frames.min() <= frames.max() < episode["length"]:
            raise ValueError(f"{SCORES}/{self._path.name} scores frames that the episode does not have")
        columns = {IS_SCORED: np.ones(len(frames), bool)}
        for field in self.schema:
            is_number = any(
                test(field.type) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
            )
            if field.name in SCORE_NUMBERING:
                continue
            if is_number and field.name not in self._has_nulls:
                columns[field.name] = table[field.name].to_numpy().astype(field.type.to_pandas_dtype())
            else:
                columns[field.name] = np.array([json.dumps(value) for value in table[field.name].to_pylist()], TEXT)
        extras = {}
        for name, values in columns.items():
            rows = extras[f"{SCORES}/{self.name}/{name}"] = np.zeros(episode["length"], values.dtype)
            rows[frames] = values
        return extras


def remember(metadata: Metadata, flags: dict[str, str], scores: Sequence[ScoreFile], job: Job) -> None:
    """Put the dataset's `Origin` into the job's attributes. What the store remembers of an earlier one stays."""
    held = {**(job.store_attrs or {}), **job.updated_attrs}
    earlier = Origin.of(held)
    if ORIGIN in held and not earlier.features:
        job.skip(f"the attribute {ORIGIN}: the store uses that name for something else")
        return
    origin = Origin(
        features=metadata.features | earlier.features,
        info=metadata.further_info() | earlier.info,
        flags=flags | earlier.flags,
        done=earlier.done or job.done,
        episode_columns=metadata.episode_columns | earlier.episode_columns,
        scores={each.name: as_base64(each.schema.serialize().to_pybytes()) for each in scores} | earlier.scores,
        files=earlier.files or _side_files(metadata, job),
        episodes=earlier.episodes or digest_of((each["episode_index"], each["length"]) for each in metadata.episodes),
    )
    job.attrs[ORIGIN] = job.updated_attrs[ORIGIN] = json.loads(
        json.dumps(asdict(origin)), parse_constant=lambda _: None
    )


def _side_files(metadata: Metadata, job: Job) -> dict[str, str]:
    root = metadata.root.resolve()
    templates = [metadata.info.get(name) or "" for name in ("data_path", "video_path")]
    passed_over = {"data", "videos", "images", SCORES, "meta/episodes", *(each.split("/")[0] for each in templates)}
    own = set(OWN_FILES) - (set() if metadata.subtasks() else {SUBTASKS_FILE})
    found = []
    for folder, folders, names in os.walk(root):
        place = Path(folder).relative_to(root)
        folders[:] = [name for name in folders if name[0] != "." and (place / name).as_posix() not in passed_over]
        found += [(place / name).as_posix() for name in names if name[0] != "." or name == ".gitattributes"]
    files = {}
    room = MOST_SIDE_BYTES
    for name in sorted(set(found) - own, key=lambda name: (name != "README.md", name)):
        # In the Hub's cache every file is a link to a blob.
        target = (root / name).resolve()
        is_inside = target.is_relative_to(root) or target.parent == root.parent.parent / "blobs"
        if not is_inside or not target.is_file():
            job.skip(f"{name}: it is not a file inside the dataset")
        elif target.stat().st_size > room:
            job.skip(f"{name}: a store keeps {MOST_SIDE_BYTES >> 20} MiB of a dataset's other files at most")
        else:
            room -= target.stat().st_size
            files[name] = as_base64(target.read_bytes())
    return files


def _opened(path: Path) -> Any:
    refuse_lfs_pointer(path)
    return require("pyarrow.parquet", "parquet").ParquetFile(path)


def _row_group(path: Path, metadata: Any, group: int) -> Any:
    with require("pyarrow.parquet", "parquet").ParquetFile(path, metadata=metadata) as opened:
        return opened.read_row_group(group)


def _flat(column: Any) -> np.ndarray:
    """Older datasets have each value in a list of one."""
    values = column.combine_chunks()
    return (values.flatten() if is_list(values.type) else values).to_numpy(zero_copy_only=False)
