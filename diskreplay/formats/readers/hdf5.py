"""HDF5 files: D4RL and other flat ones, robomimic, ManiSkill, ALOHA, d3rlpy, Tianshou, or a group an episode."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import media
from diskreplay.formats.arrays.lazy import (
    MAX_ARRAYS,
    TEXT,
    Array,
    Lazy,
    by_whole_chunks,
    check_claim,
    is_text,
    reshaped,
    window,
)
from diskreplay.formats.arrays.npy import split_records
from diskreplay.formats.arrays.whole_files import read_json
from diskreplay.formats.ingest import episode_axes, ring_buffers
from diskreplay.formats.ingest.key_roles import usual_field
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.writers.columns import PREFIX
from diskreplay.tree import MAX_DEPTH

MAX_INFO_CHARACTERS = 4096
_TIANSHOU_ARRAYS = ("ndarray", "Tensor")
_EPISODE_GROUP = re.compile(r"(?:[a-z]*(?:demo|traj|ep|roll|run)[a-z]*[_-]?)?(\d+)", re.IGNORECASE)


def recognises(path: Path, head: bytes) -> bool:
    return b"\x89HDF\r\n\x1a\n" in (head[:8], head[512:520])


def read(path: Path, job: Job) -> Iterator[Table]:
    import h5py

    with h5py.File(path, "r") as file:
        if "columns" in file and "num_episodes" in file:
            yield from _d3rlpy(file)
        elif isinstance(file.get("data"), h5py.Group) and (names := episode_groups(file["data"], job)):
            yield from _robomimic(file, names, job)
        elif names := episode_groups(file, job):
            yield from _grouped(path, file, names, job)
        elif "_meta" in file and "maxsize" in file.attrs:
            yield from _tianshou(file, job)
        elif "action" in file and "observations/qpos" in file:
            yield _aloha(file, job)
        else:
            yield from episode_axes.by_name(_flat(file, job), job)


def episode_groups(parent: Any, job: Job) -> list[str]:
    """Return the children in the order of their numbers, if they are groups named as episode_0, episode_1, ..."""
    import h5py

    matches = {name: _EPISODE_GROUP.fullmatch(name) for name in parent}
    numbers = {name: int(match[1]) for name, match in matches.items() if match}
    if not numbers or not isinstance(parent.get(next(iter(numbers))), h5py.Group):
        return []
    for name in matches.keys() - numbers.keys():
        job.skip(f"{name}: not part of an episode")
    return sorted(numbers, key=numbers.__getitem__)


def arrays_in(group: Any) -> dict[str, Array]:
    """Return the datasets under a group by their paths. Nothing outside the file is opened."""
    import h5py

    arrays: dict[str, Array] = {}
    pending = [("", group)]
    seen = 0
    for prefix, parent in pending:
        for name in parent:
            seen += 1
            if seen > MAX_ARRAYS or prefix.count("/") > MAX_DEPTH:
                raise InvalidInput(
                    f"{group.name} holds more than {MAX_ARRAYS:,} entries, or nests them more than {MAX_DEPTH} deep. "
                    "Save the steps in fewer arrays."
                )
            outside = isinstance(parent.get(name, getlink=True), h5py.ExternalLink)
            node = None if outside else parent[name]
            if isinstance(node, h5py.Group):
                pending.append((f"{prefix}{name}/", node))
            elif node is None or (isinstance(node, h5py.Dataset) and (node.is_virtual or node.external)):
                raise InvalidInput(f"{prefix}{name} is kept in another file. Import that file, or copy the data in.")
            elif isinstance(node, h5py.Dataset) and node.shape is not None:
                arrays[prefix + name] = _array(prefix + name, node)
    return split_records(arrays)


def info_of(node: Any, job: Job) -> dict[str, Any]:
    """Return the attributes that can be episode info: numbers and short texts."""
    info = {}
    for name, value in node.attrs.items():
        if name.startswith(PREFIX):
            continue
        short = isinstance(value, str | bytes) and len(value) <= MAX_INFO_CHARACTERS
        if short or isinstance(value, np.integer | np.floating | np.bool_):
            info[name] = value
        else:
            job.skip(f"the attribute {name}: not a number or a short text")
    return info


def _array(name: str, dataset: Any) -> Array:
    import h5py

    check_claim(name, dataset, dataset.id.get_storage_size())
    if h5py.check_string_dtype(dataset.dtype) and not media.holds_files(dataset):
        text = dataset.asstr("utf-8", "replace")
        if not dataset.shape:
            return np.array(text[()])
        return Lazy(dataset.shape, TEXT, lambda start, stop: text[start:stop].astype(TEXT))
    if not dataset.shape:
        return np.asarray(dataset[()])
    if dataset.chunks and dataset.id.get_create_plist().get_nfilters():
        return by_whole_chunks(name, dataset, dataset.chunks)
    return dataset


def _flat(file: Any, job: Job) -> Table:
    arrays = arrays_in(file)
    if "discrete_action" in arrays:
        roles = {"episode_terminals": "done", "discrete_action": "skip", "version": "skip"}
        # episode_terminals marks every end, so a termination elsewhere is a flag inside its episode.
        return Table("d3rlpy 1 HDF5", arrays, roles, inner_terminations="episode_terminals" in arrays)
    is_d4rl = {"observations", "actions", "rewards", "terminals"} <= set(arrays)
    for name, value in info_of(file, job).items():
        if name in ring_buffers.POSITION_NAMES and name not in arrays:
            arrays[name] = np.asarray(value)
        else:
            job.skip(f"the attribute {name}: it describes the file, not an episode")
    return Table("D4RL HDF5" if is_d4rl else "HDF5", ring_buffers.in_order(arrays, job), {"metadata": "skip"})


def _tianshou(file: Any, job: Job) -> Iterator[Table]:
    """Read what `save_hdf5` wrote. A vector buffer gives each environment a ring of its own, in a range of rows."""
    arrays = {f"_meta/{name}": array for name, array in arrays_in(file["_meta"]).items()}
    roles = {f"_meta/{name}": usual_field(name) or name for name in file["_meta"]}
    for name in list(arrays):
        if name in file and file[name].attrs.get("__data_type__", "ndarray") not in _TIANSHOU_ARRAYS:
            del arrays[name]
            job.skip(f"{name}: Tianshou pickled it, since it is not numbers")
    if "_offset" in file:
        starts = file["_offset"][:]
        sizes = file["_lengths"][:]
        heads = file["last_index"][:] + 1 - starts
    else:
        starts = [0]
        sizes = [file.attrs["_size"]]
        heads = [file.attrs.get("_insertion_idx", file.attrs.get("_index"))]  # It was _index before version 1.2.
    stops = [*starts[1:], file.attrs["maxsize"]]
    for env, (start, stop, size, head) in enumerate(zip(starts, stops, sizes, heads, strict=True)):
        ring = {name: window(array, int(start), int(stop)) for name, array in arrays.items()}
        in_order = ring_buffers.oldest_first(ring, job, size=int(size), head=int(head))
        yield Table("Tianshou HDF5", in_order, roles, stream=env)


def _d3rlpy(file: Any) -> Iterator[Table]:
    episodes: dict[int, dict[str, str]] = {}
    for name in file:
        match = re.fullmatch(r"(?P<key>[a-z_]+)_(?P<episode>\d+)(?:_(?P<position>\d+))?", name)
        if match:
            key = f"{match['key']}/_index_{match['position']}" if match["position"] else match["key"]
            episodes.setdefault(int(match["episode"]), {})[key] = name
    if len(episodes) != file["num_episodes"][()]:
        raise ValueError(f"it holds {len(episodes):,} of its {file['num_episodes'][()]:,} episodes")
    for number in sorted(episodes):
        arrays = {key: _array(key, file[name]) for key, name in episodes[number].items()}
        if arrays["actions"].dtype.kind in "iu" and arrays["actions"].shape[1:] == (1,):
            arrays["actions"] = reshaped(arrays["actions"], ())
        yield Table("d3rlpy 2 HDF5", arrays, episode=f"episode {number}")


def _robomimic(file: Any, names: list[str], job: Job) -> Iterator[Table]:
    about = dict(file["data"].attrs)
    shared = {}
    for attribute, key in (("env_args", "env_name"), ("problem_info", "language_instruction")):
        value = json.loads(about.get(attribute) or "{}").get(key)
        if isinstance(value, str):
            shared[key] = value
    if "env_args" in about:
        job.attrs.setdefault("env_args", json.dumps(json.loads(about["env_args"])))
    others = sorted(set(about) - {"env_args", "total", "num_demos"})
    if others:
        job.skip(f"the attributes {', '.join(others)} of data: they describe the file, not an episode")
    masks = _masks(file, job)
    if "problem_info" in about and not job.alignment:
        job.assume(
            "rows are kept as LIBERO's trainers read them, with each observation from after its row's action "
            "(to pair it with the next action, pass --layout late-action-reward)"
        )
    for name in names:
        group = file["data"][name]
        arrays = arrays_in(group)
        info = info_of(group, job)
        info.pop("num_samples", None)
        info |= shared | {f"mask_{mask}": name in members for mask, members in masks.items()}
        roles = {"obs": "observation", "next_obs": "next_observation", "actions": "action"}
        yield Table("robomimic HDF5", arrays, roles, episode=name, info=info)


def _masks(file: Any, job: Job) -> dict[str, set[str]]:
    """Return the demonstrations that each of robomimic's filter keys lists, such as mask/train."""
    masks = {}
    for name, members in (arrays_in(file["mask"]) if "mask" in file else {}).items():
        if len(members.shape) == 1 and (is_text(members) or not members.shape[0]):
            masks[name] = set(members[:].tolist())
        else:
            job.skip(f"mask/{name}: not a list of demonstrations")
    return masks


def _grouped(path: Path, file: Any, names: list[str], job: Job) -> Iterator[Table]:
    listed = {}
    shared = {}
    is_maniskill = names[0].startswith("traj_") and path.with_suffix(".json").is_file()
    if is_maniskill:
        about = read_json(path.with_suffix(".json"))
        listed = {f"traj_{episode['episode_id']}": episode for episode in about.get("episodes", [])}
        shared = {"env_id": about.get("env_info", {}).get("env_id")}
    for name in names:
        arrays = arrays_in(file[name])
        described = shared | listed.get(name, {})
        info = {key: value for key, value in described.items() if isinstance(value, str | int | float)}
        for key in described.keys() - info.keys():
            job.skip(f"{key} in the JSON file: not a number or a text")
        info.pop("elapsed_steps", None)
        roles = {"obs": "observation"}
        if not any(key.split("/")[0] == "obs" and array.shape[-1:] != (0,) for key, array in arrays.items()):
            roles = {"env_states": "observation"}  # demonstrations are published without observations
        format = "ManiSkill HDF5" if is_maniskill else "HDF5, a group for each episode"
        yield Table(format, arrays, roles, episode=name, info=info | info_of(file[name], job))


def _aloha(file: Any, job: Job) -> Table:
    arrays = arrays_in(file)
    info = info_of(file, job)
    # With `compress`, OpenCV took the RGB frames for BGR when it encoded them, so other decoders return them reversed.
    channels = "bgr" if info.pop("compress", False) else "rgb"
    arrays.pop("compress_len", None)
    return Table("ALOHA HDF5", arrays, episode="the episode", info=info, channels=channels)
