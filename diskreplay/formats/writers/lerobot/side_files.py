"""The files beside a dataset's own: those that its source had, the subtasks, and GR00T's modality.json."""

import base64
import re
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

from diskreplay.formats.readers.lerobot_metadata import SUBTASKS, SUBTASKS_FILE, names_in
from diskreplay.formats.readers.lerobot_origin import digest_of
from diskreplay.formats.writers.job import ExportJob
from diskreplay.formats.writers.lerobot.layouts import write_json, write_numbered
from diskreplay.formats.writers.lerobot.outline import DatasetPlan
from diskreplay.text import first_few

MODALITY = "meta/modality.json"
_ABOUT_THE_WHOLE = re.compile(r"readme|licen[cs]e|notice|citation|\.gitattributes", re.IGNORECASE)
"""How the names start of files that stay true whichever episodes are written."""

Features = Mapping[str, Mapping[str, Any]]


def write(job: ExportJob, plan: DatasetPlan, features: Features, root: Path, wants_modality: bool) -> None:
    for key, name in plan.names.items():
        if name == SUBTASKS and (labels := job.meaning.labels(key)):
            write_numbered(root / SUBTASKS_FILE, "subtask", list(map(str, labels)))

    origin = plan.origin
    has_all_episodes = origin.episodes == digest_of(
        (each.info.get("episode_index"), each.length) for each in plan.episodes
    )
    stale = []
    for name, content in origin.files.items():
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or "\\" in name or "\0" in name or (root / path).exists():
            continue
        if name == MODALITY and _layout_of(origin.features) != _layout_of(features):
            job.notes.append(f"The source's {MODALITY} is left out, since the state, action or cameras have changed.")
        elif name == MODALITY or has_all_episodes or _ABOUT_THE_WHOLE.match(path.name):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(base64.b64decode(content))
        else:
            stale.append(name)
    if stale:
        job.notes.append(f"Left out, as they may describe episodes or frames that have changed: {first_few(stale)}.")

    if wants_modality and not (root / MODALITY).exists():
        modality = _modality(features)
        if modality:
            write_json(root / MODALITY, modality)
        else:
            job.notes.append(
                f"There is no {MODALITY}, which GR00T needs, since observation.state or action has no names. Give "
                'them in the attribute "names".'
            )


def _layout_of(features: Features) -> dict[str, Any]:
    """What a modality.json relies on."""
    inputs = [name for name in features if name.startswith(("observation", "action"))]
    are_cameras = [name for name in inputs if features[name].get("dtype") in ("video", "image")]
    return {name: name in are_cameras or (features[name].get("shape"), names_in(features[name])) for name in inputs}


def _modality(features: Features) -> dict[str, Any] | None:
    """Group neighbouring elements into arms and grippers by their names."""
    modality: dict[str, Any] = {}
    for kind, name in ("state", "observation.state"), ("action", "action"):
        names = names_in(features.get(name, {}))
        if not names:
            return None
        groups = modality[kind] = {}
        start = 0
        for part, members in groupby(names, _part_of_robot):
            stop = start + len(list(members))
            groups[f"{part}_{start}" if part in groups else part] = {"start": start, "end": stop}
            start = stop
    videos = [name for name, feature in features.items() if feature["dtype"] == "video"]
    short = {name.removeprefix("observation.").removeprefix("images.").replace(".", "_"): name for name in videos}
    modality["video"] = {camera: {"original_key": name} for camera, name in short.items()}
    modality["annotation"] = {"human.task_description": {"original_key": "task_index"}}
    return modality


def _part_of_robot(name: str) -> str:
    words = re.split(r"[^a-z]+", name.lower())
    side = next((word for word in words if word in ("left", "right")), None)
    if any(word.startswith(("grip", "finger")) for word in words):
        return f"{side}_gripper" if side else "gripper"
    return f"{side or 'single'}_arm"
