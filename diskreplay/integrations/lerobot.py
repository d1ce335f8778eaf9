"""LeRobot: a reader for the datasets that `diskreplay export --format lerobot --link` writes.

Importing this module registers the reader, after which `LeRobotDataset(..., root=ROOT)` reads the store. Running it is
`lerobot-train` with the reader registered:

    python -m diskreplay.integrations.lerobot --dataset.repo_id=local/robot --dataset.root=ROOT --policy.type=act
"""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import DiskReplayError, InvalidInput
from diskreplay.formats.readers.lerobot_metadata import LINK_FILE, LINK_FORMAT, LINK_FRAMES
from diskreplay.formats.writers.lerobot.features import as_written_distances
from diskreplay.optional import require
from diskreplay.sampling.dataset import Dataset
from diskreplay.sampling.shapes import Offsets
from diskreplay.storage.images import channels_last
from diskreplay.store.store import open
from diskreplay.store.view import View
from diskreplay.tree import flatten, name_of

require("lerobot.datasets.storage", "lerobot")

import torch  # noqa: E402
from lerobot.datasets import dataset_reader, feature_utils, io_utils, storage, utils, video_utils  # noqa: E402

__all__ = ["Reader"]


class Reader(dataset_reader.BaseDatasetReader):
    """Gives the items that LeRobot's own reader would give for a full export. `LeRobotDataset` makes it.

    Raises:
        InvalidInput: The store has moved or changed since it was linked, or an option cannot be honoured.
    """

    def __init__(
        self,
        meta: Any,
        root: Any,
        episodes: list[int] | None,
        delta_timestamps: dict[str, list[float]] | None,
        image_transforms: Callable[..., Any] | None,
        tolerance_s: float,
        return_uint8: bool,
        depth_output_unit: str,
        revision: str | None = None,
        token: Any = None,
        **others: Any,
    ):
        if others:
            raise InvalidInput(f"a linked dataset has no use for {', '.join(others)}. Leave that out.")
        self._meta = meta
        self._return_uint8 = return_uint8
        self._depth_unit = depth_output_unit
        self.set_image_transforms(image_transforms)
        self.episodes = utils.resolve_episode_indices(episodes, meta.total_episodes)
        self._deltas: dict[str, list[int]] = {}
        if delta_timestamps is not None:
            feature_utils.check_delta_timestamps(delta_timestamps, meta.fps, tolerance_s)
            self._deltas = feature_utils.get_delta_indices(delta_timestamps, meta.fps)

        link = json.loads(Path(meta.root, LINK_FILE).read_text())
        self._fields: dict[str, str] = link["fields"]
        self._depth = link["depth"]
        view = _linked_view(link, meta.root)
        self._lengths = view.episodes["length"]
        chosen = view if self.episodes is None else view.select(sorted(set(self.episodes)))
        offsets = {self._fields[name]: deltas for name, deltas in self._deltas.items() if name in self._fields}
        self._data = Dataset(chosen, Offsets(offsets), fields=list(self._fields.values()))

        others = {name: feature for name, feature in meta.features.items() if name not in self._fields}
        features = feature_utils.get_hf_features_from_features(others)
        self._frames = io_utils.load_nested_dataset(Path(meta.root, LINK_FRAMES), features, self.episodes)

    @property
    def num_frames(self) -> int:
        return len(self._data)

    @property
    def num_episodes(self) -> int:
        return len(self._lengths if self.episodes is None else self.episodes)

    @cached_property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        if self.episodes is None:
            return None
        return {index: place for place, index in enumerate(self._frames.data.column("index").to_pylist())}

    def get_item(self, idx: int) -> dict[str, Any]:
        return self.get_items([idx])[0]

    def get_items(self, indices: list[int]) -> list[dict[str, Any]]:
        if not len(indices):
            return []
        arrays = {name_of(key): rows for key, rows in flatten(self._data[indices]).items()}
        columns = {name: self._as_loaded(name, arrays[field]) for name, field in self._fields.items()}
        places = np.asarray(indices) % len(self)
        frames = self._frames[places.tolist()]
        for name, values in frames.items():
            is_text = self._meta.features[name]["dtype"] in ("string", "language")
            columns[name] = values if is_text else torch.tensor(values)

        steps = np.array(frames["frame_index"])[:, None]
        lasts = self._lengths[frames["episode_index"]][:, None] - 1
        for name, deltas in self._deltas.items():
            wanted = steps + deltas
            columns[f"{name}_is_pad"] = torch.from_numpy((wanted < 0) | (wanted > lasts))
            if name not in self._fields:
                rows = places[:, None] + wanted.clip(0, lasts) - steps
                columns[name] = torch.tensor(self._frames[rows.ravel().tolist()][name]).reshape(rows.shape)
        columns["task"] = self._meta.tasks.index[frames["task_index"]].tolist()

        items = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        cameras, depth_cameras = self._meta.camera_keys, self._meta.depth_keys
        depth_units = video_utils.image_depth_units(self._meta)
        for item in items:
            video_utils.apply_rgb_transforms(item, self._image_transforms, cameras, depth_cameras)
            video_utils.convert_image_depth_units(item, depth_units, self._depth_unit)
        return items

    def _as_loaded(self, name: str, rows: np.ndarray) -> Any:
        """Give a field's rows the dtype and the axes that they would have after a trip through LeRobot's files."""
        kind = self._meta.features[name]["dtype"]
        leading = rows.shape[: 1 + (name in self._deltas)]
        shape = rows.shape[len(leading) :]
        if kind != "video":
            rows = as_written_distances(rows, self._depth.get(name))
        if kind not in ("image", "video"):
            dtype: Any = {"b": bool, "f": np.float32}.get(rows.dtype.kind, np.int64)
            return torch.from_numpy(rows.astype(dtype, copy=False).reshape(leading if shape == (1,) else rows.shape))

        # NumPy moves the channels faster than the loader would, when it stacks the items.
        images = np.ascontiguousarray(np.moveaxis(channels_last(rows.reshape(-1, *shape), shape), -1, 1))
        if images.dtype == np.uint8:
            frames = video_utils.normalize_rgb_frames(torch.from_numpy(images), self._return_uint8 and kind == "video")
        elif kind == "video":
            encoder = video_utils.depth_encoder_configs(self._meta)[name]
            levels = torch.from_numpy(images.astype(np.int32))
            frames = video_utils.dequantize_depth_frames(levels, encoder, self._depth_unit)
        else:
            frames = torch.from_numpy(images.astype(np.float32))
        if kind == "video" and leading[1:] == (1,):
            leading = leading[:1]  # LeRobot gives a video's lone frame no axis of time
        return frames.reshape(*leading, *images.shape[1:])


def _linked_view(link: Mapping[str, Any], root: Path) -> View:
    again = "Link it again with: diskreplay export STORE ROOT --format lerobot --link --force"
    try:
        store = open(link["store"], at=link["tag"])
    except DiskReplayError as error:
        raise InvalidInput(f"{root} is linked to {link['store']}, which did not open ({error}). {again}") from error
    if store.fingerprint() != link["fingerprint"]:
        raise InvalidInput(
            f"{link['store']} has changed since {root} was linked to it, so the episodes and statistics there are "
            f"stale. {again}. With --at TAG, the link outlasts changes."
        )
    return store.select_ids(link["episodes"])


def localize_root(repo_id: str | None, root: Any, *_: Any, **__: Any) -> Path:
    """LeRobot offers each reader a root that is a URL, and passes over those that raise this."""
    raise FileNotFoundError("a linked dataset is a local folder, though its store may be at a URL")


DATASET_READER = Reader
storage.register_dataset_reader(LINK_FORMAT, "diskreplay.integrations.lerobot")

if __name__ == "__main__":
    require("lerobot.scripts.lerobot_train", "lerobot").main()
