"""What the import tests share: small datasets whose values say where they came from, and a plain view of a store."""

import h5py
import numpy as np
import pytest

import diskreplay as dr


def episodes(store):
    """Each episode as lists, with its end and its own info. Observations have T+1 rows where the final one is known."""
    if not isinstance(store, dr.View):
        with dr.open(store) as opened:
            return episodes(opened)
    return [
        as_lists(store.episode(number)) | {"end": str(end), "info": without_source(store.episode_info(number))}
        for number, end in enumerate(store.episodes["end"])
    ]


def without_source(info):
    return {name: value for name, value in info.items() if name != "source_file"}


def as_lists(value):
    if isinstance(value, dict):
        return {name: as_lists(child) for name, child in value.items()}
    return tuple(map(as_lists, value)) if isinstance(value, tuple) else value.tolist()


def outline(found):
    return [(episode["observation"], episode["end"]) for episode in found]


def imported(source, **options):
    """Import into a new store beside the source; return its episodes and the report."""
    store = source.parent / f"out{len(list(source.parent.glob('out*')))}.zarr"
    report = dr.import_data(source, store, **options)
    found = episodes(store)
    assert (report.episodes, report.steps) == (len(found), sum(len(each["terminated"]) for each in found))
    return found, report


def refused(source, *parts, **options):
    """The import fails with a message that names the source and has `parts`, and leaves nothing behind."""
    before = set(source.parent.iterdir())
    with pytest.raises(dr.DiskReplayError) as caught:
        dr.import_data(source, source.parent / "refused.zarr", **options)
    for part in (source.name, *parts):
        assert part in str(caught.value)
    assert set(source.parent.iterdir()) == before
    return str(caught.value)


def notes(report):
    return "\n".join(report.assumed + report.skipped)


def npz(path, compressed=False, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    (np.savez_compressed if compressed else np.savez)(path, **arrays)
    return path


def hdf5(path, arrays, attrs=None, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) else {}))
        for node, values in (attrs or {}).items():
            file[node].attrs.update(values)
    return path


def transitions(**changes):
    """Two episodes, 0-1-2 and 10-11-12, as a hand-written buffer saves them. Only the second one's end is flagged."""
    arrays = {
        "state": np.array([0.0, 1, 10, 11]),
        "action": np.array([5, 6, 7, 8]),
        "reward": np.array([1.0, 2, 3, 4]),
        "next_state": np.array([1.0, 2, 11, 12]),
        "done": np.array([0.0, 0, 0, 1]),
    }
    return {name: array for name, array in (arrays | changes).items() if array is not None}


TRANSITIONS = [([0, 1, 2], "cut"), ([10, 11, 12], "terminated")]
