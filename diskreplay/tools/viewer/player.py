"""What the page needs to play one episode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.store.view import View, handle_of
from diskreplay.tools.flags.find import COLUMNS, Flag, find_flags
from diskreplay.tools.viewer import films
from diskreplay.tools.viewer.episode_steps import EpisodeSteps, Outdated
from diskreplay.tools.viewer.panels import LINES, Panels, info_roles
from diskreplay.tools.viewer.table_columns import rounded_returns
from diskreplay.tree import name_of

CLIP_FRAMES = 16
CLIP_STEPS = 128
"""The most steps in a clip, with cameras and without."""
_CLIP_PIXELS = 2_500_000
_FEWEST_CLIP_FRAMES = 4
"""Large frames come in shorter clips, since the next take has to wait for the clip that is under way."""
_COMPARING_FLAGS = ("unusual length", "duplicate")
"""These come from the check of the whole store. The others are worked out for each episode that is opened."""

Picture = tuple[bytes, str]


def describe(view: View, episode: int) -> dict[str, Any]:
    """Return an episode's facts and info as of the latest commit. It reads no steps."""
    handle = handle_of(view)

    def read() -> dict[str, Any]:
        extent = EpisodeSteps(view, episode).extent()
        alone = view.select_ids([episode])
        facts = alone.episodes.columns(["return", "end", "expert"])
        info = alone.episode_info(0)
        note_key = info_roles(handle.rows.manifest.info_keys, view.fields)["note"]
        return vars(extent) | {
            "id": episode,
            "return": rounded_returns(facts["return"])[0],
            "end": facts["end"][0],
            "expert": facts["expert"][0],
            "info": list(info.items()),
            "note": info.get(str(note_key), ""),
        }

    return handle.read(read, refresh=True)


def fields(steps: EpisodeSteps) -> dict[str, Any]:
    """Return how an episode's fields are shown."""
    layout = Panels(steps.view)
    plots = [
        {"name": name_of(key), "dimensions": layout.dimensions(key), "discrete": layout.fields[key].dtype.kind in "biu"}
        for key in layout.plots
    ]
    cameras = [films.camera(steps, key, layout.meaning.depth(key)) for key in layout.cameras]
    pixels = sum(camera["width"] * camera["height"] for camera in cameras)
    return {
        "cameras": cameras,
        "plots": plots,
        "texts": [name_of(key) for key in layout.texts],
        "lines": LINES,
        "clip_steps": np.clip(_CLIP_PIXELS // pixels, _FEWEST_CLIP_FRAMES, CLIP_FRAMES) if cameras else CLIP_STEPS,
    }


def clip(
    steps: EpisodeSteps, start: int, stop: int, firsts: Mapping[str, int], scales: Sequence[films.Scale]
) -> tuple[dict[str, Any], list[Picture]]:
    """Return all that is shown of some steps, from one read: their exact values, and a picture for each camera.

    The clip starts later than `start` if those steps have been evicted.
    """
    layout = Panels(steps.view)
    if len(scales) != len(layout.cameras) or stop - start > (CLIP_FRAMES if scales else CLIP_STEPS):
        raise InvalidInput("that is not a clip of this store. Reload the page.")
    start, block = steps.read([*layout.cameras, *layout.plots, *layout.texts], start, stop)
    if block is None:
        raise Outdated("those steps have been evicted or trimmed away.")
    rows = {key: values[: len(block)] for key, values in block.data.items()}
    numbers = {}
    for key in layout.plots:
        lines = layout.lines(key, firsts)
        numbers[name_of(key)] = {
            "first": lines.start,
            "names": layout.line_names(key, lines),
            "units": layout.line_units(key, lines),
            # As text, a value has the fewest digits that tell it from all others of its dtype.
            "rows": rows[key].reshape(len(block), -1)[:, lines.start : lines.stop].astype(str),
        }
    texts = {name_of(key): rows[key] for key in layout.texts}
    pictures = [films.film(rows[key], scale) for key, scale in zip(layout.cameras, scales, strict=True)]
    return {"start": start, "stop": start + len(block), "numbers": numbers, "texts": texts}, pictures


def flags(view: View, episode: int, store_flags: Sequence[Flag]) -> list[dict[str, Any]]:
    alone = view.select_ids([episode])
    first, index = handle_of(view).read(
        lambda: (EpisodeSteps(view, episode).extent().first, alone.episodes.columns(COLUMNS))
    )
    found = find_flags(alone, index).flags + [flag for flag in store_flags if flag.kind in _COMPARING_FLAGS]
    return [
        {
            "kind": flag.kind,
            "text": flag.text,
            "steps": None if flag.steps is None else [first + flag.steps.start, first + flag.steps.stop],
        }
        for flag in found
    ]
