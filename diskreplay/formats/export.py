"""Write a store in a layout that other programs read."""

import importlib
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from diskreplay.errors import DiskReplayError, InvalidInput, StorageError
from diskreplay.formats.dtypes import still_true
from diskreplay.formats.filters import Filters
from diskreplay.formats.sidecar.codec import Recorder
from diskreplay.formats.writers.job import FORMATS_WITH_VIDEO, ExportJob
from diskreplay.formats.writers.target import check_target
from diskreplay.progress import Progress, silent
from diskreplay.storage import disk
from diskreplay.storage.atomic import published
from diskreplay.store.store import Store, open
from diskreplay.store.view import View, handle_of

FORMATS = {
    "npz": ("npz", "write_buffer"),
    "npz-d4rl": ("npz", "write_d4rl"),
    "npz-episodes": ("npz", "write_episodes"),
    "d4rl": ("hdf5", "write_d4rl"),
    "minari": ("minari", "write"),
    "robomimic": ("hdf5", "write_robomimic"),
    "diffusion-policy": ("diffusion_policy", "write"),
    "parquet": ("parquet", "write"),
    "lerobot": ("lerobot.writing", "write"),
    "lerobot-v2": ("lerobot.writing", "write_v2"),
    "mp4": ("mp4", "write"),
}
"""Each format's module in `writers`, which is imported on use, and its function there."""

_SUFFIXES = {
    ".npz": ("npz", "npz-d4rl"),
    ".h5": ("d4rl", "robomimic"),
    ".hdf5": ("d4rl", "robomimic"),
    ".zarr": ("diffusion-policy",),
    ".parquet": ("parquet",),
    ".mp4": ("mp4",),
}


@dataclass(frozen=True)
class Exported:
    """What `export` wrote.

    Attributes:
        path: The file or folder.
        format: The name of its format.
        steps: How many steps other programs see in it.
        episodes: How many episodes they see.
        arrays: The names of its arrays.
        notes: What the format cannot hold or spells differently. Importing the export restores all of it, except
            from lerobot and mp4.
    """

    path: Path
    format: str
    steps: int
    episodes: int
    arrays: tuple[str, ...]
    notes: tuple[str, ...]


def export(
    source: View | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    episode: int | None = None,
    camera: str | None = None,
    fps: float | None = None,
    link: bool = False,
    force: bool = False,
    progress: Progress = silent,
    **filters: Any,
) -> Exported:
    """Write a store in a layout that other programs read.

    It streams, so the store may be larger than RAM. Steps that are added meanwhile are not part of it. What the layout
    has no place for goes into one extra entry named "diskreplay", from which `import_data` restores it. The
    formats with video, LeRobot's and mp4, have no such entry, and say what they leave out.

    A store that was filled from a hand-written buffer's .npz gives the same five arrays bit for bit, with the dtype
    and the shape that `reward` and `done` had.

    Args:
        source: A store, a view or the path of a store.
        out: The file or folder to write. It appears whole and synced, or not at all.
        format: One of npz, npz-d4rl, npz-episodes, d4rl, minari, robomimic, diffusion-policy, parquet, lerobot,
            lerobot-v2 and mp4. It may be left out when `out` ends in .npz, .zarr, .parquet or .mp4.
        episode: The position of the only episode to export, among those that pass the filters. An mp4 holds one.
        camera: The field that an mp4 shows. By default, the first of the largest images.
        fps: The frame rate of lerobot and mp4. By default, the store's attribute `fps`. With neither, lerobot is
            refused and mp4 plays at 30.
        link: For lerobot: write only the metadata, which points at the store. `diskreplay.integrations.lerobot` reads
            it for as long as the store, or the tag that it was opened at, is unchanged.
        force: Whether to replace a file or the folder of an earlier export. A store is never replaced, and neither is
            a folder with other files in it.
        progress: Called with the steps written so far and the total.
        filters: The options of `resample` that choose episodes: `min_return`, `max_return`, `min_length`,
            `max_length`, `where`, `drop`, `drop_ids`, `top`, `fraction`, `count`, `expert_share`, `balance` and `seed`.

    Returns:
        What was written, with notes on what the format cannot hold.

    Raises:
        AlreadyExists: Something is at `out` that may not be replaced.
        InvalidInput: The format is unclear or cannot hold a field, or `source` has no steps.
        NotEnoughData: No episode passes the filters.
        MissingDependency: The format needs the extra `parquet`, `video` or `images`.
        StorageError: The disk refused a write, or a ring evicted steps before they were read.

    Example:
        ```python
        dr.export(store, "demos.hdf5", format="robomimic", where={"expert": True}).notes
        ```
    """
    if "://" in str(out):
        raise InvalidInput(f"{out} is a URL. Export to a local path, then upload that.")
    format = _choose_format(Path(out), format)
    if camera is not None and format != "mp4":
        raise InvalidInput(f"--camera (camera=) is for mp4, and {format} holds every field. Leave it out.")
    if fps is not None and format not in FORMATS_WITH_VIDEO:
        raise InvalidInput(f"--fps (fps=) is for lerobot and mp4, and {format} has no frame rate. Leave it out.")
    if link and format != "lerobot":
        raise InvalidInput(f"--link (link=) is for lerobot, and {format} cannot point at a store. Leave it out.")
    module, function = ("lerobot.writing", "write_link") if link else FORMATS[format]
    write = getattr(importlib.import_module(f"diskreplay.formats.writers.{module}"), function)
    target = Path(out).expanduser().resolve()
    with ExitStack() as stack:
        view = source if isinstance(source, View) else stack.enter_context(open(source))
        notes: list[str] = []
        if filters:
            (view,) = Filters(**filters).choose(view, notes)
        if episode is not None:
            view = view.select([episode])
        handle_of(view).refresh()  # what another handle has deleted must stay behind
        attrs = still_true(view.attrs, (), whole=isinstance(view, Store))
        if fps is not None:
            attrs["fps"] = fps
        view = view.select(slice(None))  # later episodes stay out
        if not len(view):
            raise InvalidInput(f"{view.path} has no steps to export in the chosen episodes. See: diskreplay info.")
        try:
            check = partial(check_target, force=force)
            with published([target], check) as (draft,), closing(Recorder(draft.parent)) as sidecar:
                job = ExportJob(view, format, target, sidecar, progress, attrs)
                job.camera = camera
                write(job, draft)
        except DiskReplayError:
            raise
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise StorageError(f"{out} was not written: {cause}. {disk.advice_for(error)}") from error
    names = tuple(column.name for column in job.columns)
    return Exported(Path(out), format, job.steps, job.num_episodes, names, (*notes, *job.notes))


def _choose_format(out: Path, format: str | None) -> str:
    suffix = out.suffix.lower()
    fitting = _SUFFIXES.get(suffix, tuple(FORMATS))
    if format is None and (suffix == ".npz" or len(fitting) == 1):
        return fitting[0]
    if format in fitting:
        return str(format)
    if format is None:
        cause = "the name does not tell the format"
    elif format in FORMATS:
        cause = f"{format} is not a format of {suffix} files"
    else:
        cause = f"{format} is not a format"
    raise InvalidInput(f"{out}: {cause}. Give --format (format=) one of: {', '.join(fitting)}.")
