"""A store and a plain list of steps, written side by side, so that one can be checked against the other."""

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np

import diskreplay as dr
from diskreplay.block import Block, End
from diskreplay.storage import backend, disk
from diskreplay.store import claims
from diskreplay.store.read import episode_index
from diskreplay.store.staging import arena
from diskreplay.store.write import add_block, add_step, writer
from diskreplay.tree import flatten

OPEN, TERMINATED, TRUNCATED, CUT = End


def shrink(patch, slots=10, alignment=16 << 10):
    """Make buffers, chunks and leases so small that a few steps cross them all. Nothing commits on a timer or syncs."""
    patch.setattr(arena, "BUFFER_BYTES", slots * 6000)
    patch.setattr(arena, "LANE_STEPS", 3)
    patch.setattr(add_block, "LONGEST_RUN", 4)
    patch.setattr(add_step, "LONGEST_RUN", 4)
    patch.setattr(backend, "CHUNK_BYTES", 1 if alignment < 4096 else 30_000)
    patch.setattr(backend, "ALIGNMENT", alignment)
    patch.setattr(claims, "LEASE", 64)
    patch.setattr(writer, "COMMIT_SECONDS", 1e6)
    patch.setattr(writer, "EPISODE_LEASE", 2)
    patch.setattr(episode_index, "_BATCH", 5)
    patch.setattr(disk, "sync", lambda descriptor: None)


def observe(numbers):
    """An image, which is read with preadv or decompressed, and a narrow array, which is mapped."""
    numbers = np.asarray(numbers)
    image = (numbers[..., None] + np.arange(4800) // 100).astype(np.uint8)
    return {"image": image.reshape(*numbers.shape, 40, 40, 3), "state": numbers[..., None] + np.arange(128)}


def crash(store):
    """Stop as a killed process would."""
    with store._handle.lock:
        if store._handle.writer:
            store._handle.writer.abandon()
    store.close()


@dataclass
class Step:
    number: int
    episode: int
    observation: int
    following: int
    end: End
    expert: bool
    info: dict
    extra: str | None
    final: bool = True
    last_of_call: bool = True
    id: int | None = None


def visible(steps, floor, capacity):
    online = [step for step in steps if not step.expert]
    hidden = {step.number for step in online[: max(floor, len(online) - (capacity or len(online)))]}
    return [step for step in steps if step.number not in hidden]


def check(view, steps, still_open=None):
    """Assert that every way to read `view` gives `steps`. With `still_open` unknown, open and cut count as one."""
    grouped = {}
    for step in steps:
        grouped.setdefault(step.episode, []).append(step)
    episodes = [grouped[episode] for episode in sorted(grouped)]
    assert len(view) == len(steps)
    assert len(view.expert) == sum(step.expert for step in steps)
    table, lasts = dict(view.episodes), [own[-1] for own in episodes]
    assert table["length"].tolist() == [len(own) for own in episodes]
    assert table["return"].tolist() == [sum(step.number / 4 for step in own) for own in episodes]
    assert table["expert"].tolist() == [step.expert for step in lasts]
    assert table["final"].tolist() == [step.final for step in lasts]
    assert (np.diff(table["id"]) > 0).all()
    ends = [step.end or (OPEN if step.episode in (still_open or ()) else CUT) for step in lasts]
    found = ["cut" if end == "open" and still_open is None else end for end in table["end"]]
    assert found == [end.name.lower() for end in ends]
    for name in "task", "score":
        assert table.get(name, np.full(len(lasts), None)).tolist() == [step.info.get(name) for step in lasts]

    pieces = [piece for block in view.blocks(max_bytes=40_000) for piece in block.pieces()]
    assert [n for piece in pieces for n in piece.data[("action",)]] == [s.number for own in episodes for s in own]
    by_number = {step.number: step for step in steps}
    for piece in pieces:
        own = [by_number[number] for number in piece.data[("action",)].tolist()]
        _check_rows(piece.data, own, closed=True)
        assert piece.flags()[0].tolist() == [step.end == TERMINATED for step in own]
        assert (piece.infos or [{}])[0] == grouped[own[0].episode][-1].info
    for position in {0, len(episodes) // 2, len(episodes) - 1} if episodes else ():
        own, episode = episodes[position], view.episode(position)
        assert episode.pop("terminated").tolist() == [step.end == TERMINATED for step in own]
        assert episode.pop("truncated").tolist() == [step.end == TRUNCATED for step in own]
        _check_rows(flatten(episode), own, closed=own[-1].final)
        assert view.episode_info(position) == own[-1].info


def check_batch(batch, steps):
    by_number = {step.number: step for step in steps}
    own = [by_number[number] for number in batch["action"].tolist()]
    np.testing.assert_equal(batch["observation"], observe([step.observation for step in own]))
    np.testing.assert_equal(batch["next_observation"], observe([step.following for step in own]))
    assert batch["terminated"].tolist() == [step.end == TERMINATED for step in own]
    assert batch["truncated"].tolist() == [step.end == TRUNCATED for step in own]
    assert batch["expert"].tolist() == [step.expert for step in own]
    assert all(step.id in (None, id) for step, id in zip(own, batch["id"].tolist(), strict=True))


def _check_rows(data, own, closed):
    observations = observe([step.observation for step in own] + [own[-1].following] * closed)
    assert {step.extra for step in own} <= {None, *(key[0] for key in data)}
    for key, rows in data.items():
        if key[0] == "observation":
            assert np.array_equal(rows, observations[key[1]])
        else:
            factors = [{"action": 1, "reward": 0.25, step.extra: 3}.get(key[0], 0) for step in own]
            assert rows.tolist() == [step.number * factor for step, factor in zip(own, factors, strict=True)]


class Recorder:
    """Each step's action is its own number, so whatever a store holds tells how far into the list it reaches."""

    def __init__(self, path, **options):
        self.path, self.options, self.store = path, options, None
        self.steps, self.streams, self.ids = [], {}, set()
        self.pending = [], {}
        """The steps and streams of a call that has raised."""
        self.flushed = self.floor = 0
        self.capacity = None
        self._numbers, self._episodes, self._observations = count(1), count(), count(1)

    def open(self, capacity=None):
        self.store = dr.open(self.path, "a", capacity=capacity, evict=True, **self.options)
        self.floor = sum(not step.expert for step in self.steps) - sum(not step.expert for step in self.visible())
        self.capacity, self.streams = capacity or self.capacity, {}

    def writes(self):
        return self.store is not None and self.store.writable

    def visible(self, stop=None):
        return visible(self.steps[:stop], self.floor, self.capacity)

    def check(self):
        check(self.store, self.visible(), {step.episode for step in self.streams.values() if not step.end})

    def reach(self, view):
        """How many steps of the list `view` stands for. That must be whole calls, and all that were flushed."""
        newest = _newest(view)
        stop = max(self.flushed, sum(step.number <= newest for step in self.steps))
        assert not stop or self.steps[stop - 1].last_of_call
        return stop

    def add(self, end=OPEN, expert=False, info=None, extra=None, jump=False):
        step = self._step((expert, "add"), end, info, extra, jump)
        with self._adding([step], {(expert, "add"): step}) as ids:
            observations = {"observation": observe(step.observation), "next_observation": observe(step.following)}
            flags = {"terminated": end == TERMINATED, "truncated": end == TRUNCATED}
            ids.append(self.store.add(**observations, **flags, **_values(step.number, extra), expert=expert, info=info))

    def add_batch(self, ends, expert=False, infos=None, extra=None, jumps=()):
        """An end of None masks its env out."""
        rows = {
            env: self._step((expert, env), end, infos and infos[env], extra, env in jumps)
            for env, end in enumerate(ends)
            if end is not None
        }

        def column(name):
            return np.array([getattr(rows[env], name) if env in rows else 0 for env in range(len(ends))])

        with self._adding(list(rows.values()), {(expert, env): step for env, step in rows.items()}) as ids:
            given = self.store.add_batch(
                observation=observe(column("observation")),
                next_observation=observe(column("following")),
                terminated=column("end") == TERMINATED,
                truncated=column("end") == TRUNCATED,
                mask=column("number") > 0,
                expert=expert,
                info=infos,
                **_values(column("number"), extra),
            )
            assert (given >= 0).tolist() == [end is not None for end in ends]
            ids += given[given >= 0].tolist()

    def add_episode(self, length, end=TERMINATED, expert=False, info=None, extra=None, final=True):
        own = self._piece(None, length, end, expert, info, extra, final)
        with self._adding(own, {}) as ids:
            ids += self.store.add_episode(
                observation=observe([step.observation for step in own] + [own[-1].following] * final),
                terminated=end == TERMINATED,
                truncated=end == TRUNCATED,
                expert=expert,
                info=info,
                **_values(np.array([step.number for step in own]), extra),
            ).tolist()

    def add_block(self, lengths, end=TRUNCATED, expert=False, info=None):
        """Only the last piece has `end`, so it alone may stay open. The first goes on one that did."""
        ends, stream = [TERMINATED] * (len(lengths) - 1) + [end], (expert, "block")
        pieces = [
            self._piece(None if n else self.streams.get(stream), length, ends[n], expert, info, None, True)
            for n, length in enumerate(lengths)
        ]
        own = [step for piece in pieces for step in piece]
        rows = [n for piece in pieces for n in (*(step.observation for step in piece), piece[-1].following)]
        data = flatten({"observation": observe(rows), **_values(np.array([step.number for step in own]), None)})
        infos, final = [piece[-1].info for piece in pieces], np.ones(len(ends), bool)
        with self._adding(own, {stream: own[-1]}):
            self.store.add_block(Block(data, np.array(lengths), np.array(ends), final, None, infos, expert))

    def cut(self, envs=None):
        self.store.cut(envs)
        self.streams = {key: step for key, step in self.streams.items() if envs is not None and key[1] not in envs}

    def flush(self):
        self.store.flush()
        self.flushed = len(self.steps)

    def close(self):
        self.store.close()
        self.flushed, self.streams = len(self.steps), {}

    def clear(self):
        self.flush()
        self.store.clear()
        self.floor = sum(not step.expert for step in self.steps)
        self.streams = {key: step for key, step in self.streams.items() if step.expert}

    def crash(self):
        crash(self.store)
        with dr.open(self.path) as reader:
            self.flushed = self.reach(reader)
        self.steps, self.streams = self.steps[: self.flushed], {}
        self.open()

    def reconcile(self):
        """After a call has raised, follow the store: it kept the call or dropped it, and may have cut episodes."""
        (steps, streams), self.pending = self.pending, ([], {})
        if kept := bool(steps) and _newest(self.store) >= steps[0].number:
            self.steps, self.streams = self.steps + steps, self.streams | streams
        if not len(self.store.online):
            self.floor = sum(not step.expert for step in self.steps)
        episodes = sorted({step.episode for step in self.visible()})
        cut = {episode for episode, end in zip(episodes, self.store.episodes["end"], strict=True) if end == "cut"}
        going = {expert for expert, own in self.store._handle.writer.streams.items() if own.open_episodes()}
        self.streams = {key: step for key, step in self.streams.items() if step.episode not in cut and key[0] in going}
        return kept

    @contextmanager
    def transaction(self):
        before, streams = len(self.steps), self.streams
        try:
            with self.store.transaction():
                self.flushed = before
                yield
                for step in self.steps[before:-1]:
                    step.last_of_call = False
        except BaseException:
            self.pending, self.steps = (self.steps[before:], self.streams), self.steps[:before]
            self.streams = streams if self.streams is streams else {}
            raise
        self.flushed = len(self.steps)

    @contextmanager
    def _adding(self, steps, streams):
        self.pending, ids = (steps, streams), []
        for step in steps[:-1]:
            step.last_of_call = False
        yield ids
        assert len(self.ids) + len(ids) == len(self.ids | set(ids)), "an id was handed out twice"
        self.ids.update(ids)
        for step, id in zip(steps, ids, strict=False):
            step.id = id
        self.steps, self.streams, self.pending = self.steps + steps, self.streams | streams, ([], {})

    def _step(self, stream, end, info, extra, jump):
        return self._piece(None if jump else self.streams.get(stream), 1, end, stream[0], info, extra, True)[0]

    def _piece(self, last, length, end, expert, info, extra, final):
        if last is None or last.end:
            last = Step(0, next(self._episodes), 0, next(self._observations), OPEN, expert, {}, None)
        steps, info = [], last.info | (info or {})
        for _ in range(length):
            number, following = next(self._numbers), next(self._observations)
            steps.append(last := Step(number, last.episode, last.following, following, OPEN, expert, info, extra))
        last.end, last.final, last.following = end, final, last.following if final else last.observation
        return steps


def _newest(view):
    return max(block.data[("action",)].max() for block in view.blocks(["action"])) if len(view) else 0


def _values(numbers, extra):
    return {"action": numbers, "reward": numbers / 4, **({extra: numbers * 3} if extra else {})}
