"""PyTorch: batches as tensors, and a sampler as a dataset for `DataLoader`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from diskreplay.errors import FixedSetting, InvalidInput, InvalidType
from diskreplay.integrations.loader_board import LoaderBoard
from diskreplay.optional import require
from diskreplay.sampling import checks
from diskreplay.sampling.mix import Mix
from diskreplay.sampling.prioritized import PriorityState
from diskreplay.sampling.sampler import Sampler, stream_of
from diskreplay.sampling.workers.assignments import ASSIGNMENTS, Assignments, not_passed_on
from diskreplay.sampling.workers.passes import Passes
from diskreplay.sampling.workers.relay import Relay
from diskreplay.store.handle import Handle
from diskreplay.store.view import handle_of

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

__all__ = ["SamplerDataset", "to_tensors"]

_PASSES: WeakKeyDictionary[Sampler, Passes] = WeakKeyDictionary()
"""Counted for each sampler, not each dataset: workers never move the original on, so a new dataset would repeat."""
_BOARDS: WeakKeyDictionary[Sampler, LoaderBoard] = WeakKeyDictionary()


def to_tensors(batch: Any, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Any:
    """Return a batch of arrays or tensors as tensors, nested the same way. Text stays as it is.

    A tensor shares its array's memory unless it is cast or moved.

    Args:
        batch: What a sampler or a loader gave.
        dtype: The dtype of floats. Images stay `uint8`, and ids `int64`.
        device: For a CUDA device the batch goes through pinned memory, and the call does not wait for the transfer.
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
    """A sampler's batches as tensors, for `DataLoader(dataset, batch_size=None)` or torchdata's `StatefulDataLoader`.

    Workers draw different batches in every pass, and split each epoch of `Epochs`. What they draw follows from the
    sampler's seed, never from torch's. New priorities, and settings that are assigned, reach them before the next batch
    they draw. With `Epochs`, the sampler's own settings and `Mix` weights wait for the next epoch's workers, and
    persistent ones raise.

    The allowance of `replay_ratio` is copied when workers start. At most 4,194,304 priorities can be updated between
    two of a worker's batches. Workers follow the store's commits or, at a URL, `store.refresh()`.

    Args:
        sampler: For several ranks, give it `shard=(rank, world)`.
        dtype: As for `to_tensors`.
        device: As for `to_tensors`. Workers cannot use one.
    """

    _worker_state: dict[str, Any] | None = None
    """In a worker: a state that was loaded, for the next pass to go on from."""
    _has_drawn = False
    _waiting_setting: str | None = None
    """In a worker: a setting that was assigned, and that it cannot take."""

    def __init__(self, sampler: Sampler, dtype: torch.dtype | None = None, device: torch.device | str | None = None):
        self.sampler = checks.instance("sampler", sampler, Sampler, "dr.Sampler(store, batch_size=256)")
        self.dtype, self.device = _checked(dtype, device)
        if sampler not in _PASSES:
            _PASSES[sampler] = Passes()
            ASSIGNMENTS[sampler] = Assignments()
            self._use_board(LoaderBoard())
        self._connect(None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sampler" and "sampler" in vars(self):
            raise FixedSetting("a dataset's sampler is fixed. Make another SamplerDataset.")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """With `Epochs`: the number of batches in a pass, whatever the number of workers."""
        return len(self.sampler)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # Not a generator: a worker must join every pass, even one that is broken off before its first batch.
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            batches = iter(self.sampler)
        elif self._join_pass(worker):
            _BOARDS[self.sampler].begin_pass(worker.id, worker.num_workers)
            batches = self._drawn_by(worker.id, iter(self.sampler))
        else:
            return iter(())
        return (to_tensors(batch, self.dtype, self.device) for batch in batches)

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """`Sampler.update_priorities` for tensors on any device, with or without gradients."""
        if isinstance(ids, torch.Tensor):
            ids = ids.cpu()
        if isinstance(errors, torch.Tensor):
            errors = errors.detach().cpu().double()
        self.sampler.update_priorities(ids, errors)

    def state_dict(self, taken: int | None = None) -> dict[str, Any]:
        """Return the sampler's state, moved on past what workers have drawn. Without workers it is just the sampler's.

        Args:
            taken: How many batches the loop has taken in this pass. Workers read ahead, so inside an epoch of
                `Epochs` only the loop knows that. Leave it out between epochs.

        Raises:
            InvalidInput: Workers are inside an epoch, and `taken` is left out.
        """
        passes = _PASSES[self.sampler]
        stream = stream_of(self.sampler)
        if stream.turn is not None:  # a StatefulDataLoader asks each worker's copy
            return passes.worker_state(stream)
        if taken is None and stream.epochs and _BOARDS[self.sampler].is_inside_pass():
            raise InvalidInput(
                "the loader's workers are inside an epoch, and cannot tell how much of it the loop has taken. "
                "Give that number of batches, as in dataset.state_dict(taken=10), or use a StatefulDataLoader."
            )
        return passes.state(stream, None if taken is None else checks.whole("taken", taken, 0))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from this dataset's state or a sampler's, with any number of workers. Make the loader afterwards."""
        if torch.utils.data.get_worker_info() is None:
            self.sampler.load_state_dict(state)
            _PASSES[self.sampler] = Passes()
            _BOARDS[self.sampler].retire()
            self._use_board(LoaderBoard())
        elif "turn" in state:
            self._worker_state = state
        else:
            raise InvalidInput(
                "this state does not say where each worker was, so it would repeat and skip batches. "
                "Load it with dataset.load_state_dict before making the loader, or start without it."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {
            "attributes": vars(self),
            "passes": _PASSES[self.sampler],
            "board": _BOARDS[self.sampler],
            "assignments": ASSIGNMENTS[self.sampler],
            "resumed": stream_of(self.sampler).resumed,
            "relay": self._relay,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled["attributes"])
        _PASSES[self.sampler] = pickled["passes"]
        # Pickles from before 0.3 have neither of these.
        self._use_board(pickled.get("board") or LoaderBoard())
        ASSIGNMENTS[self.sampler] = pickled.get("assignments") or Assignments()
        stream_of(self.sampler).resumed = pickled["resumed"]
        self._connect(pickled["relay"] if isinstance(pickled["relay"], Relay) else None)

    @property
    def _relay(self) -> Relay | None:
        selector = stream_of(self.sampler).selector
        return selector.relay if isinstance(selector, PriorityState) else None

    def _connect(self, relay: Relay | None) -> None:
        """Give a prioritised sampler a relay, unless another dataset already has."""
        selector = stream_of(self.sampler).selector
        if isinstance(selector, PriorityState) and selector.relay is None:
            selector.relay = relay or Relay()

    def _handles(self) -> set[Handle]:
        source = self.sampler.source
        return set(map(handle_of, source.sources if isinstance(source, Mix) else [source]))

    def _use_board(self, board: LoaderBoard) -> None:
        _BOARDS[self.sampler] = board
        for handle in self._handles():
            handle.followers.add(board)

    def _follow_refresh(self) -> None:
        """In a worker: move to the latest commit if the training process has. At a URL nothing else would."""
        if _BOARDS[self.sampler].take_refresh():
            for handle in self._handles():
                handle.refresh(wait=True)

    def _follow_assignments(self) -> None:
        """In a worker. Those that share an epoch would disagree on it, if each took a setting in its own time."""
        for part, name, value in ASSIGNMENTS[self.sampler].news(self.sampler):
            if not stream_of(self.sampler).epochs or not isinstance(part, Sampler | Mix):
                setattr(part, name, value)
            elif value != getattr(part, name):
                self._waiting_setting = name

    def _drawn_by(self, worker: int, batches: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Yield a worker's batches of one pass, and keep in touch with the training process."""
        board = _BOARDS[self.sampler]
        if self._has_drawn and self._waiting_setting:
            raise not_passed_on(self._waiting_setting)
        self._has_drawn = True
        for batch in batches:
            if board.is_retired():
                raise InvalidInput(
                    "a state was loaded after these workers had started, so they would go on from the old one. "
                    "Make a new DataLoader after load_state_dict."
                )
            yield batch
            self._follow_refresh()
            self._follow_assignments()
        board.end_pass(worker)

    def _join_pass(self, worker: Any) -> bool:
        """Set this worker's copy of the sampler up. Return False if it resumes a pass that it had finished."""
        if self.device is not None and torch.device(self.device).type != "cpu":
            raise InvalidInput(
                f"DataLoader workers cannot put batches on {self.device}. Leave device out, give the DataLoader "
                "pin_memory=True, and call to_tensors(batch, device=...) in the training loop."
            )
        self._follow_refresh()
        self._follow_assignments()
        if self._relay:
            self._relay.follow()
        passes = _PASSES[self.sampler]
        launch = worker.seed - worker.id
        state, self._worker_state = self._worker_state, None
        if state is None:
            passes.join(stream_of(self.sampler), worker.id, worker.num_workers, launch)
            return True
        passes.rejoin(stream_of(self.sampler), worker.id, worker.num_workers, launch, state)
        return not state["has_ended"]


def _checked(dtype: Any, device: Any) -> tuple[torch.dtype | None, torch.device | None]:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidType(f"dtype is {dtype!r}, and it applies to floats. Give one such as torch.float32, or None.")
    try:
        return dtype, None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidInput(f'device is {device!r}. Give one such as "cpu" or "cuda:0", or None.') from error
