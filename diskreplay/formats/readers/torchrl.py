"""The folders of TorchRL's `ReplayBuffer.dumps` and TensorDict's `dumps`: a raw file for each tensor."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, check_depth, mapped, raw_file
from diskreplay.formats.arrays.unpickler import widen_bfloat16
from diskreplay.formats.arrays.whole_files import read_json
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects.buffers import torchrl_tables

_STORAGE_FILE = "storage_metadata.json"


def recognises(path: Path, head: bytes) -> bool:
    if not path.is_dir():
        return False
    is_tensordict = (path / "meta.json").is_file() and any(path.glob("*.memmap"))
    return is_tensordict or (path / "storage" / _STORAGE_FILE).is_file()


def read(path: Path, job: Job) -> Iterator[Table]:
    folder = path if (path / "meta.json").is_file() else path / "storage"
    if not (folder / "meta.json").is_file():
        raise InvalidInput(
            "its TorchRL storage does not hold a TensorDict, so its tensors have no names. Load the buffer, and pass a "
            "dict of its tensors to import_data."
        )
    arrays = _tensors(folder, "", job)
    if not (folder / _STORAGE_FILE).is_file():
        yield Table("TensorDict", arrays)
        return
    storage = read_json(folder / _STORAGE_FILE)
    writer_file = folder.parent / "writer" / "metadata.json"
    writer = read_json(writer_file) if writer_file.is_file() else {}
    yield from torchrl_tables(
        arrays,
        "TorchRL buffer",
        job,
        length=storage["len"],
        cursor=writer.get("cursor"),
        written=writer.get("write_count"),
    )


def _tensors(folder: Path, prefix: str, job: Job) -> dict[str, Array]:
    """TensorDict's own loader is not used, because it may unpickle entries that are not tensors."""
    check_depth(prefix, prefix.count("/"))
    arrays: dict[str, Array] = {}
    # TensorDict spells spaces, slashes and the like in a file's name as a URL does. Its older releases did not.
    files = {unquote(child.name): child for child in folder.iterdir()} | {
        child.name: child for child in folder.iterdir()
    }
    for key, entry in read_json(folder / "meta.json").items():
        name = prefix + key
        if not isinstance(entry, dict) or not entry.keys() & {"type", "dtype"}:
            continue
        if entry.get("type") == "TensorDict":
            arrays |= _tensors(files[key], f"{name}/", job)
        elif "dtype" in entry and not entry.get("is_nested"):
            shape = tuple(entry["shape"])
            arrays[name] = _tensor(files[f"{key}.memmap"], shape, entry["dtype"]) if prod(shape) else np.empty(shape)
        else:
            job.skip(f"{name}: not a tensor of one shape")
    return arrays


def _tensor(file: Path, shape: tuple[int, ...], torch_dtype: str) -> Array:
    is_bfloat16 = torch_dtype == "torch.bfloat16"
    dtype = np.dtype("uint16" if is_bfloat16 else torch_dtype.removeprefix("torch."))
    if dtype.kind not in "biufc":
        raise ValueError(f"{file.name} has the dtype {torch_dtype}")
    if file.stat().st_size < prod(shape) * dtype.itemsize:
        raise ValueError(f"{file.name} is too short for its shape {shape}")
    if not shape:
        values = np.fromfile(file, dtype, 1)
        return (widen_bfloat16(values) if is_bfloat16 else values).reshape(())
    array = raw_file(file, dtype, shape)
    return mapped(array, widen_bfloat16, shape[1:], np.float32) if is_bfloat16 else array
