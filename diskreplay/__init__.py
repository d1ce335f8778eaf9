"""A replay buffer and dataset store for reinforcement learning that lives on disk.

Names are imported on first use, so that the command line and worker processes start quickly.
"""

import importlib
from typing import Any

from diskreplay.errors import (
    AlreadyExists,
    CorruptStore,
    DiskReplayError,
    InvalidInput,
    InvalidType,
    MissingDependency,
    NotEnoughData,
    NotFound,
    OutOfRange,
    ReadOnly,
    StorageError,
    UnknownKey,
)

_HOMES = {
    "open": "store.store",
    "Store": "store.store",
    "View": "store.view",
    "Sampler": "sampling.sampler",
    "Mix": "sampling.mix",
    "Uniform": "sampling.uniform",
    "Epochs": "sampling.epochs",
    "Prioritized": "sampling.prioritized",
    "Transitions": "sampling.shapes",
    "Windows": "sampling.shapes",
    "Returns": "sampling.returns",
    "GaussianNoise": "sampling.adjusting",
    "ScaleReward": "sampling.adjusting",
    "Normalize": "sampling.adjusting",
    "Hindsight": "sampling.hindsight",
    "import_data": "formats.importing",
    "export": "formats.exporting",
    "merge": "editing.merging",
    "resample": "editing.resampling",
    "convert": "editing.merging",
    "describe": "editing.describing",
    "report": "editing.reporting",
    "copy": "integrations.remote",
    "verify": "editing.verifying",
    "repair": "editing.repairing",
}

__all__ = [
    "AlreadyExists",
    "CorruptStore",
    "DiskReplayError",
    "InvalidInput",
    "InvalidType",
    "MissingDependency",
    "NotEnoughData",
    "NotFound",
    "OutOfRange",
    "ReadOnly",
    "StorageError",
    "UnknownKey",
]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
