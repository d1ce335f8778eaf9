"""Numbering the passes that workers make over one sampler. The training process is not told when one begins."""

import json
import os
from functools import partial
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.engine.batches import BatchStream
from diskreplay.sampling.workers.shared_file import SharedFile, trainer_pid

_ARRIVAL = np.dtype([("trainer", "i8"), ("launch", "u8"), ("worker", "i8"), ("turn", "i8")])
"""A worker joined a pass. Workers that were started together have the same `launch`."""

EpochPlace = dict[str, Any]
"""The state of an `Epochs` selector."""


class Passes:
    def __init__(self) -> None:
        self._arrivals = SharedFile()
        self._epoch = SharedFile()
        """The items of the latest epoch, as the first worker to begin it found them."""
        self._origin: EpochPlace | None = None
        """In a worker: the epoch of the first pass."""

    def join(self, stream: BatchStream, worker: int, workers: int, launch: int) -> None:
        """In a worker: set its copy of the sampler up for the next pass."""
        self._note_origin(stream)
        with self._arrivals.locked():
            turn = self._next_turn(launch, worker)
            self._note_arrival(launch, worker, turn)
            stream.become_worker(worker, workers, turn)
            if self._origin is not None:
                epoch = self._posted_epoch(trainer_pid(), turn) or self._begin_epoch(stream, self._origin, turn)
                stream.sources.hold(partial(stream.selector.load, epoch | {"batch": epoch["batch"] + worker}))
                stream.resumed = True

    def worker_state(self, stream: BatchStream) -> dict[str, Any]:
        """In a worker: where it is in its pass, for a loader that saves each worker's state."""
        has_ended = stream.epochs is not None and not stream.epochs.is_under_way
        place = {"worker": stream.context.worker, "workers": stream.context.workers, "turn": stream.turn}
        return {**place, "has_ended": has_ended, "sampler": stream.state()}

    def rejoin(self, stream: BatchStream, worker: int, workers: int, launch: int, state: dict[str, Any]) -> None:
        """In a worker: go on with the pass of a `worker_state`. Later passes are numbered on from that one."""
        if (state["worker"], state["workers"]) != (worker, workers):
            raise InvalidInput(f"the state is of a loader with {state['workers']} workers. Resume with as many.")
        self._note_origin(stream)
        with self._arrivals.locked():
            self._note_arrival(launch, worker, state["turn"])
        stream.become_worker(worker, workers, state["turn"])
        stream.load(state["sampler"])

    def state(self, stream: BatchStream, taken: int | None) -> dict[str, Any]:
        """In the training process: the state of a sampler that goes on where the workers have got to."""
        state = stream.state()
        with self._arrivals.locked():
            passes = int(self._arrivals_for(os.getpid())["turn"].max(initial=-1)) + 1
            epoch = self._posted_epoch(os.getpid(), passes - 1)
        if not passes:
            return state

        generators = np.random.default_rng([state["random"][0]["state"]["state"], passes, 0, 1]).spawn(2)
        state["random"] = [rng.bit_generator.state for rng in generators]
        state["queue"] = []
        if epoch and taken is not None:
            state["selector"] = epoch | {"batch": epoch["batch"] + taken}
        elif stream.epochs:
            state["selector"] = _before_epoch(_next_epoch(stream)["epoch"] + passes)
        return state

    def _note_origin(self, stream: BatchStream) -> None:
        if stream.epochs and self._origin is None:
            self._origin = _next_epoch(stream)

    def _arrivals_for(self, trainer: int) -> np.ndarray:
        arrivals = np.frombuffer(self._arrivals.read(), _ARRIVAL)
        return arrivals[arrivals["trainer"] == trainer]

    def _next_turn(self, launch: int, worker: int) -> int:
        """The first turn that a sibling has begun since this worker's last, or else a new one."""
        arrivals = self._arrivals_for(trainer_pid())
        siblings = arrivals[arrivals["launch"] == launch]
        own_last = siblings["turn"][siblings["worker"] == worker].max(initial=-1)
        begun = siblings["turn"][siblings["turn"] > own_last]
        return int(begun.min() if len(begun) else arrivals["turn"].max(initial=-1) + 1)

    def _note_arrival(self, launch: int, worker: int, turn: int) -> None:
        arrival = np.array((trainer_pid(), launch, worker, turn), _ARRIVAL)
        self._arrivals.write(arrival.tobytes(), len(self._arrivals.read()))

    def _begin_epoch(self, stream: BatchStream, origin: EpochPlace, turn: int) -> EpochPlace:
        """Fix the epoch's items for all workers, since the store may grow before the last of them has started."""
        assert stream.epochs is not None
        epoch = origin
        if turn or not origin["shares"]:
            stream.epochs.load(_before_epoch(origin["epoch"] + turn))
            stream.sources.hold(partial(stream.epochs.begin, stream.settings.batch_size))
            epoch = stream.epochs.state() | {"batch": 0}
        self._epoch.replace(json.dumps([trainer_pid(), turn, epoch]).encode())
        return epoch

    def _posted_epoch(self, trainer: int, turn: int) -> EpochPlace | None:
        posted = json.loads(self._epoch.read() or "[]")
        return posted[2] if posted[:2] == [trainer, turn] else None


def _next_epoch(stream: BatchStream) -> EpochPlace:
    """The epoch that a `for` over the sampler would go through: the rest of one just loaded, or a fresh one."""
    state = stream.selector.state()
    if stream.resumed and state["shares"]:
        return state | {"batch": state["batch"] - len(stream.queue)}
    return _before_epoch(state["epoch"] + bool(state["shares"]))


def _before_epoch(number: int) -> EpochPlace:
    return {"epoch": number, "batch": 0, "shares": []}
