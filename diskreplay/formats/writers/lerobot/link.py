"""A dataset that has only metadata, and points at a store for its arrays and images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diskreplay.errors import InvalidInput
from diskreplay.formats.readers.lerobot_metadata import LINK_FILE, LINK_FORMAT, LINK_FRAMES
from diskreplay.formats.writers.job import ExportJob
from diskreplay.formats.writers.lerobot import layouts
from diskreplay.formats.writers.lerobot.outline import DatasetPlan, is_text
from diskreplay.store.store import open
from diskreplay.store.view import handle_of
from diskreplay.tree import name_of


class Link(layouts.Version3):
    """It keeps a small table of what the export works out for each frame: numbers, times, flags, tasks and text."""

    def __init__(self, job: ExportJob, plan: DatasetPlan, root: Path, columns: dict[str, list[Any]]):
        super().__init__(root, columns)
        self._data = layouts.Tables(root, self.DATA_PATH.replace("data", LINK_FRAMES), layouts.DATA_FILE_MB)
        self._job = job
        self._plan = plan
        self._keys = {name: key for key, name in plan.names.items() if not is_text(job.fields[key])}
        self._scratch = root / "videos"
        self._pointer = self._point()

    def video_file(self, camera: str, number: int) -> Path:
        """A video is described by writing it. Each file replaces the one before, and the last is deleted."""
        return self._scratch / f"{camera}.mp4"

    def add_rows(self, columns: dict[str, Any], features: Mapping[str, Mapping[str, Any]]) -> None:
        super().add_rows({name: rows for name, rows in columns.items() if name not in self._keys}, features)

    def finish(self, info: dict[str, Any], statistics: layouts.Statistics, tasks: list[str]) -> None:
        if self._point() != self._pointer:
            raise InvalidInput(f"{self._job.view.path} changed while it was being linked. Tag it, and link to the tag.")
        super().finish(info | {"storage_format": LINK_FORMAT}, statistics, tasks)
        fields = {name: name_of(key) for name, key in self._keys.items()}
        depth = {name: self._plan.depth[key] for name, key in self._keys.items() if key in self._plan.depth}
        layouts.write_json(self.root / LINK_FILE, self._pointer | {"fields": fields, "depth": depth})

    def close(self) -> None:
        super().close()
        if self._scratch.exists():
            for file in self._scratch.iterdir():
                file.unlink()
            self._scratch.rmdir()

    def _point(self) -> dict[str, Any]:
        """Say how another process finds these episodes, and check that it would find these very steps."""
        view = self._job.view
        view.fingerprint()  # this commits what is staged, and refuses an open transaction
        path = view.path if "://" in str(view.path) else Path(view.path).resolve()
        tag = handle_of(view).backend.tag
        ids = view.episodes["id"].tolist()
        with open(path, at=tag) as store:
            fingerprint = store.fingerprint()
            if store.select_ids(ids).episodes["length"].tolist() != [each.length for each in self._plan.episodes]:
                raise InvalidInput(
                    f"a link needs whole episodes that hold still, and those chosen of {path} are not. "
                    "Choose whole episodes of a tag."
                )
        return {"store": str(path), "tag": tag, "fingerprint": fingerprint, "episodes": ids}
