"""JSON and JSON Lines, plain or compressed with gzip, and RLlib's batches in them. They are loaded whole."""

import base64
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import unpickler
from diskreplay.formats.arrays.lazy import Array
from diskreplay.formats.arrays.whole_files import json_bytes
from diskreplay.formats.ingest.key_roles import PICKLE_ADVICE
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects.field_lookup import without_objects
from diskreplay.formats.objects.nested_values import named_arrays
from diskreplay.formats.objects.tables import tables_of
from diskreplay.optional import require
from diskreplay.tree import MAX_DEPTH

LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonl.gz")
SUFFIXES = (".json", ".json.gz", *LINES_SUFFIXES)
_SPACE = re.compile(r"\s*")
_RLLIB_ROLES = {"terminateds": "terminated", "truncateds": "truncated", "eps_id": "episode"}
_RLLIB_BOOKKEEPING = ("prev_actions", "prev_rewards", "unroll_id", "agent_index", "t")


def recognises(path: Path, head: bytes) -> bool:
    return bool(head) and (path.name.lower().endswith(SUFFIXES) or bool(re.match(rb'\s*(\[\s*)*\{\s*"', head)))


def read(path: Path, job: Job) -> Iterator[Table]:
    values = _parse(_read_text(path))
    if isinstance(values[0], dict) and values[0].get("type") in ("SampleBatch", "MultiAgentBatch"):
        yield _rllib(values, job)
    elif len(values) > 1:
        yield from tables_of(values, "JSON Lines", job)
    else:
        yield from tables_of(values if _is_one_line(path, values[0]) else values[0], "JSON", job)


def _is_one_line(path: Path, value: Any) -> bool:
    """Whether this is a file of JSON Lines with only one step or episode so far."""
    return path.name.lower().endswith(LINES_SUFFIXES) and isinstance(value, dict)


def _read_text(path: Path) -> str:
    content = json_bytes(path)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InvalidInput(f"it is not valid {error.encoding} at byte {error.start:,}. Save it as UTF-8.") from error


def _parse(text: str) -> list[Any]:
    """Return the values that follow each other in the text: one for JSON, and one a line for JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    values = []
    position = _after_space(text, 0)
    try:
        while position < len(text):
            value, position = decoder.raw_decode(text, position)
            values.append(value)
            position = _after_space(text, position)
    except json.JSONDecodeError as error:
        raise InvalidInput(
            f"it is not valid JSON at line {error.lineno:,}, column {error.colno:,}: {error.msg}. Correct it there, "
            "or if it was cut short, remove the unfinished part."
        ) from error
    except RecursionError as error:
        raise InvalidInput(f"it is nested more than {MAX_DEPTH} deep. Flatten it.") from error
    if not values:
        raise InvalidInput("it is empty. Check that whatever wrote it finished.")
    return values


def _after_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise InvalidInput(f"one of its objects has the key {key[:100]!r} twice. Remove or rename one.")
            seen.add(key)
    return entries


def _rllib(lines: list[dict[str, Any]], job: Job) -> Table:
    """A line is a batch of fragments, so an episode may go on in a later line, after other environments' steps."""
    batches = [_rllib_batch(line, job) for line in lines]
    arrays: dict[str, Array] = {}
    for name in dict.fromkeys(name for batch in batches for name in batch):
        parts = [batch[name][:] for batch in batches if name in batch and batch[name].shape]
        if len(parts) == len(batches) and len({part.shape[1:] for part in parts}) == 1:
            arrays[name] = np.concatenate(parts)
        else:
            arrays[name] = np.array(None)
    arrays = without_objects(arrays, job)
    if "eps_id" in arrays:
        order = _by_episode(arrays)
        arrays = {name: array[:][order] if array.shape[0] == len(order) else array for name, array in arrays.items()}
    return Table("RLlib JSON", arrays, _RLLIB_ROLES | dict.fromkeys(_RLLIB_BOOKKEEPING, "skip"))


def _by_episode(arrays: dict[str, Array]) -> np.ndarray:
    """Return an order of the rows that keeps each agent's episode together, and the episodes in the order met."""
    labels = [
        np.unique(arrays[name][:], return_inverse=True)[1] for name in ("eps_id", "agent_index") if name in arrays
    ]
    _, first_rows, episodes = np.unique(np.stack(labels, axis=1), axis=0, return_index=True, return_inverse=True)
    return np.argsort(first_rows[episodes.reshape(-1)], kind="stable")


def _rllib_batch(line: dict[str, Any], job: Job) -> dict[str, Array]:
    if line.get("type") == "MultiAgentBatch":
        policies = line["policy_batches"]
        if len(policies) != 1:
            raise InvalidInput(
                f"it has the steps of several RLlib policies: {', '.join(policies)}. A store holds one kind of agent, "
                "so write each policy's batches to a file of its own."
            )
        (line,) = policies.values()
    columns = {
        name: _unpacked(name, column, job) if isinstance(column, str) else column
        for name, column in line.items()
        if name != "type"
    }
    return named_arrays(columns)


def _unpacked(name: str, text: str, job: Job) -> Any:
    """RLlib compresses a column as a pickle, in LZ4, in Base64. By default it does so with the observations."""
    if not job.allow_pickle:
        raise InvalidInput(f"RLlib saved {name} as a compressed pickle. {PICKLE_ADVICE}")
    content = require("lz4.frame", "rllib").decompress(base64.b64decode(text))
    return unpickler.load(io.BytesIO(content), len(content))
