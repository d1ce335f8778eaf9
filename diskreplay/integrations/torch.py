"""PyTorch: batches as tensors, and a sampler as a dataset for `DataLoader`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType
from diskreplay.integrations.workers import Passes, Relay
from diskreplay.optional import require
from diskreplay.sampling import checks
from diskreplay.sampling.sampler import Sampler

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

__all__ = ["SamplerDataset", "to_tensors"]

_PASSES: WeakKeyDictionary[Sampler, Passes] = WeakKeyDictionary()
"""Counted for each sampler, not each dataset: workers never move the original on, so a new dataset would repeat."""


def to_tensors(batch: Any, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Any:
    """Return a batch of arrays or tensors as tensors, nested the same way. Text stays as it is.

    `dtype` applies to floats only. A tensor shares its array's memory unless it is cast or moved. For a CUDA device it
    goes through pinned memory, and the call does not wait for the transfer.
    """
    dtype, target = _checked(dtype, device)

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            shareable = value.flags.writeable and min(value.strides, default=0) >= 0
            value = torch.from_numpy(value if shareable else value.copy())
        elif isinstance(value, Mapping):
            return {name: convert(child) for name, child in value.items()}
        elif type(value) in (tuple, list):
            return type(value)(map(convert, value))
        elif not isinstance(value, torch.Tensor):
            return value
        if dtype is not None and value.is_floating_point():
            value = value.to(dtype)
        if target is not None and target.type == "cuda" and value.device.type == "cpu":
            return value.pin_memory().to(target, non_blocking=True)
        return value if target is None else value.to(target)

    return convert(batch)


class SamplerDataset(torch.utils.data.IterableDataset):
    """A sampler's batches as tensors, for `DataLoader(dataset, batch_size=None)`. `dtype` and `device`: `to_tensors`.

    Workers draw different batches in every pass, and split each epoch of `Epochs`. What they draw follows from the
    sampler's seed, never from torch's. New priorities reach them before the next batch they draw, and `beta` goes along
    with each update. For several ranks, give the sampler `shard=(rank, world)`.
    """

    def __init__(self, sampler: Sampler, dtype: torch.dtype | None = None, device: torch.device | str | None = None):
        self.sampler = checks.instance("sampler", sampler, Sampler, "dr.Sampler(store, batch_size=256)")
        self.dtype, self.device = _checked(dtype, device)
        if sampler not in _PASSES:
            _PASSES[sampler] = Passes()
        if sampler.select.weighs and not self._relay:
            Relay(sampler)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Not a generator: a worker must join every pass, even one that is broken off before its first batch.
        if worker := torch.utils.data.get_worker_info():
            if self.device is not None and self.device.type != "cpu":
                raise InvalidInput(
                    f"DataLoader workers cannot put batches on {self.device}. Leave device out, give the DataLoader "
                    "pin_memory=True, and call to_tensors(batch, device=...) in the training loop."
                )
            if self._relay:
                self._relay.follow()
            _PASSES[self.sampler].join(self.sampler, worker.id, worker.num_workers, worker.seed - worker.id)
        return (to_tensors(batch, self.dtype, self.device) for batch in self.sampler)

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """`Sampler.update_priorities` for tensors on any device, with or without gradients."""
        if isinstance(errors, torch.Tensor):
            errors = errors.detach().cpu().double()
        self.sampler.update_priorities(ids.cpu() if isinstance(ids, torch.Tensor) else ids, errors)

    def state_dict(self, taken: int | None = None) -> dict[str, Any]:
        """Return the sampler's state, moved on past what workers have drawn. Without workers it is just the sampler's.

        Workers read ahead, so say how many batches the loop has `taken` in this pass to resume inside an epoch of
        `Epochs`. Otherwise the state resumes with a fresh pass.
        """
        return _PASSES[self.sampler].state(self.sampler, None if taken is None else checks.whole("taken", taken, 0))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from this dataset's state or a sampler's, with any number of workers. Call it before they start."""
        self.sampler.load_state_dict(state)
        _PASSES[self.sampler] = Passes()

    def __getstate__(self) -> dict[str, Any]:
        relay = self._relay and (self._relay.board, self._relay.seen)
        passes = _PASSES[self.sampler]
        return {"attributes": vars(self), "passes": passes, "resumed": self.sampler._resumed, "relay": relay}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled["attributes"])
        _PASSES[self.sampler], self.sampler._resumed = pickled["passes"], pickled["resumed"]
        if pickled["relay"] and not self._relay:
            Relay(self.sampler, *pickled["relay"])

    @property
    def _relay(self) -> Relay | None:
        return self.sampler._chooser if isinstance(self.sampler._chooser, Relay) else None


def _checked(dtype: Any, device: Any) -> tuple[torch.dtype | None, torch.device | None]:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidType(f"dtype is {dtype!r}, and it applies to floats. Give one such as torch.float32, or None.")
    try:
        return dtype, None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidInput(f'device is {device!r}. Give one such as "cpu" or "cuda:0", or None.') from error
