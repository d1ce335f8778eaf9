"""What a sampler's copies in worker processes must agree on: the pass, its epoch, and the priorities."""

import fcntl
import json
import multiprocessing
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import context, reduction
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.sampling.prioritized import PriorityChooser
from diskreplay.sampling.sampler import Sampler
from diskreplay.sampling.selector import Draw

RING = 1 << 22
"""How many priority updates a worker may fall behind by."""

_ARRIVAL = np.dtype([("trainer", "i8"), ("launch", "u8"), ("worker", "i8"), ("turn", "i8")])
_HEAD = np.dtype([("written", "i8"), ("beta", "f8")])
_UPDATE = np.dtype([("pool", "i4"), ("id", "i8"), ("priority", "f8")])


class Board:
    """A nameless file that child processes share, however they are started. Any other pickle gives a new one."""

    def __init__(self, inherited: Any = None, owner: int | None = None):
        if inherited is None:
            self._fd, path = tempfile.mkstemp(prefix="diskreplay-")
            os.unlink(path)
        else:
            self._fd = inherited.detach()
        self.owner = owner or os.getpid()
        weakref.finalize(self, os.close, self._fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return Board, (reduction.DupFd(self._fd), self.owner) if context.get_spawning_popen() else ()

    @contextmanager
    def locked(self) -> Iterator[None]:
        fcntl.lockf(self._fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        return os.pread(self._fd, os.fstat(self._fd).st_size if size is None else size, offset)

    def write(self, content: bytes, offset: int = 0) -> None:
        while content:
            written = os.pwrite(self._fd, content, offset)
            content, offset = content[written:], offset + written

    def replace(self, content: bytes) -> None:
        os.ftruncate(self._fd, 0)
        self.write(content)


class Passes:
    """Numbers the passes that workers make over one sampler. The training process is not told when one begins."""

    def __init__(self) -> None:
        self._arrivals, self._epoch = Board(), Board()
        self._origin: dict[str, Any] | None = None

    def join(self, sampler: Sampler, worker: int, workers: int, launch: int) -> None:
        """In a worker: set its copy up for the next pass. Workers that were started together have the same `launch`."""
        chooser, trainer = sampler._chooser, _trainer()
        if chooser.ends and self._origin is None:
            self._origin = _next_epoch(sampler)
        with self._arrivals.locked():
            turn = self._arrive(trainer, launch, worker)
            sampler._as_worker(worker, workers, turn)
            if self._origin is not None:
                epoch = self._latest(trainer, turn) or self._begin(sampler, self._origin, trainer, turn)
                chooser.load(epoch | {"batch": epoch["batch"] + worker})
                sampler._resumed = True

    def state(self, sampler: Sampler, taken: int | None) -> dict[str, Any]:
        """In the training process: the state of a sampler that goes on where the workers have got to."""
        state = sampler.state_dict()
        with self._arrivals.locked():
            log = np.frombuffer(self._arrivals.read(), _ARRIVAL)
            passes = int(log["turn"][log["trainer"] == os.getpid()].max(initial=-1)) + 1
            epoch = self._latest(os.getpid(), passes - 1)
        if not passes:
            return state
        streams = np.random.default_rng([state["random"][0]["state"]["state"], passes, 0, 1]).spawn(2)
        state |= {"random": [rng.bit_generator.state for rng in streams], "queue": []}
        if epoch and taken is not None:
            state["selector"] = epoch | {"batch": epoch["batch"] + taken}
        elif sampler._chooser.ends:
            state["selector"] = {"epoch": _next_epoch(sampler)["epoch"] + passes, "batch": 0, "shares": []}
        return state

    def _arrive(self, trainer: int, launch: int, worker: int) -> int:
        """Take the first turn that a sibling has begun since this worker's last, or else begin one."""
        log = np.frombuffer(self._arrivals.read(), _ARRIVAL)
        own = log[log["trainer"] == trainer]
        siblings = own[own["launch"] == launch]
        begun = siblings["turn"][siblings["turn"] > siblings["turn"][siblings["worker"] == worker].max(initial=-1)]
        turn = int(begun.min() if len(begun) else own["turn"].max(initial=-1) + 1)
        self._arrivals.write(np.array((trainer, launch, worker, turn), _ARRIVAL).tobytes(), log.nbytes)
        return turn

    def _begin(self, sampler: Sampler, origin: dict[str, Any], trainer: int, turn: int) -> dict[str, Any]:
        """Fix the epoch's items for all workers, since the store may grow before the last of them has started."""
        chooser, epoch = sampler._chooser, origin
        if turn or not origin["shares"]:
            chooser.load({"epoch": origin["epoch"] + turn, "batch": 0, "shares": []})
            sampler._sources.hold(lambda: chooser.draw(sampler.batch_size, sampler._quotas))
            epoch = chooser.state() | {"batch": 0}
        self._epoch.replace(json.dumps([trainer, turn, epoch]).encode())
        return epoch

    def _latest(self, trainer: int, turn: int) -> dict[str, Any] | None:
        posted = json.loads(self._epoch.read() or "[]")
        return posted[2] if posted[:2] == [trainer, turn] else None


class Relay(PriorityChooser):
    """Takes the place of a sampler's chooser, and passes its updates and its beta on to the copies in workers.

    A copy starts with the priorities of the moment it was made, and replays later updates from a ring before it draws.
    """

    def __init__(self, sampler: Sampler, board: Board | None = None, seen: int = 0):
        vars(self).update(vars(sampler._chooser))
        self._hold, self.board = sampler._sources.hold, board or Board()
        self.seen = 0 if self.board.owner == os.getpid() else seen
        self._follows = False
        sampler._chooser = self

    def follow(self) -> None:
        if self.board.owner != _trainer():
            raise InvalidInput(
                "this dataset was made in another process, so new priorities would not reach its workers. "
                "Make the sampler and the dataset in the process that trains."
            )
        self._follows = True

    def update(self, position: int, ids: np.ndarray, priorities: np.ndarray) -> None:
        apply = super().update
        self._hold(lambda: apply(position, ids, priorities))  # refreshes: a worker may have seen newer commits
        if self.board.owner != os.getpid():
            return
        updates = np.empty(len(ids), _UPDATE)
        updates["pool"], updates["id"], updates["priority"] = position, ids, priorities
        with self.board.locked():
            for offset, rows in _stretches(self.seen, len(updates)):
                self.board.write(updates[rows].tobytes(), offset)
            self.seen += len(updates)
            self.board.write(np.array((self.seen, self.options.beta), _HEAD).tobytes())

    def draw(self, size: int, quotas: Callable[[int, list[int]], list[int]]) -> Draw:
        if self._follows:
            self._catch_up()
        return super().draw(size, quotas)

    def _catch_up(self) -> None:
        with self.board.locked():
            written, beta = np.frombuffer(self.board.read(0, _HEAD.itemsize) or bytes(_HEAD.itemsize), _HEAD)[0].item()
            if written <= self.seen:
                return
            if written - self.seen > RING:
                raise InvalidInput(
                    f"{written - self.seen:,} priorities changed between two batches of a worker, and only {RING:,} "
                    "are kept for it. Make a new DataLoader after so large an update."
                )
            content = b"".join(
                self.board.read(offset, (rows.stop - rows.start) * _UPDATE.itemsize)
                for offset, rows in _stretches(self.seen, written - self.seen)
            )
        updates = np.frombuffer(content, _UPDATE)
        for position in np.unique(updates["pool"]).tolist():
            newest_first = updates[updates["pool"] == position][::-1]
            ids, rows = np.unique(newest_first["id"], return_index=True)
            super().update(position, ids, newest_first["priority"][rows])
        self.seen, self.options.beta = written, beta


def _stretches(first: int, count: int) -> Iterator[tuple[int, slice]]:
    """Where `count` updates lie in the ring: each offset in the file, with the rows that go there."""
    done = 0
    while done < count:
        slot = (first + done) % RING
        rows = slice(done, min(count, done + RING - slot))
        yield _HEAD.itemsize + slot * _UPDATE.itemsize, rows
        done = rows.stop


def _next_epoch(sampler: Sampler) -> dict[str, Any]:
    """The epoch that a `for` over the sampler would go through: the rest of one just loaded, or a fresh one."""
    state = sampler._chooser.state()
    if sampler._resumed and state["shares"]:
        return state | {"batch": state["batch"] - len(sampler._queue)}
    return {"epoch": state["epoch"] + bool(state["shares"]), "batch": 0, "shares": []}


def _trainer() -> int:
    parent = multiprocessing.parent_process()
    return parent.pid or 0 if parent else 0
