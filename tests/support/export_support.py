"""Stores to export, and a way to compare what comes back."""

import numpy as np

import diskreplay as dr
from diskreplay.formats.export import FORMATS
from diskreplay.tree import flatten

NAMES = {
    "npz": "out.npz",
    "npz-d4rl": "out.npz",
    "npz-episodes": "out",
    "d4rl": "out.hdf5",
    "minari": "out-v0",
    "robomimic": "out.hdf5",
    "diffusion-policy": "out.zarr",
    "parquet": "out.parquet",
}
assert set(NAMES) == set(FORMATS) - {"lerobot", "lerobot-v2", "mp4"}  # those do not carry all of a store


def add(store, observations, /, end="truncated", final=True, **options):
    """Add an episode in which each action and reward tells the observation it follows."""
    observations = np.asarray(observations, np.float32)[:, None]
    acted = observations[:-1] if final else observations
    flags = {} if end == "cut" else {end: True}
    store.add_episode(observation=observations, action=acted + 0.5, reward=acted[:, 0] * 2, **flags, **options)


def add_every_end(store):
    add(store, [0, 1, 2], "truncated", expert=True, info={"task": "open", "seed": 3})
    add(store, [10, 11], "terminated")
    add(store, [20, 21, 22], "truncated", final=False)
    add(store, [30], "cut", final=False)
    add(store, [40, 41], "terminated", final=False)
    add(store, [50, 51, 52], "cut")
    return store


TRANSITIONS = [(0, 1, False), (1, 2, False), (10, 11, True), (20, 21, False), (21, 22, False)]
TRANSITIONS += [(40, 41, False), (41, 41, True), (50, 51, False), (51, 52, False)]
"""Observation, next observation and termination of each step of `add_every_end` that can be learnt from."""


def export(source, folder, format, **options):
    return dr.export(source, folder / NAMES[format], format=format, **options)


def contents(view):
    """Everything that an export must keep, with arrays as bytes."""
    index = view.episodes
    return [
        {
            "arrays": {key: (v.dtype, v.shape, v.tobytes()) for key, v in flatten(view.episode(position)).items()},
            "end": str(index["end"][position]).replace("open", "cut"),
            "final": bool(index["final"][position]),
            "expert": bool(index["expert"][position]),
            "info": view.episode_info(position),
        }
        for position in range(view.num_episodes)
    ]


def reimport(path, **options):
    back = path.parent / "back.zarr"
    dr.import_data(path, back, **options)
    return dr.open(back)
