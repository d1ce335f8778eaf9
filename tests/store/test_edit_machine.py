"""Random sequences of recording and editing, checked against a list after each one."""

import os
import shutil
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
from edit_model import Editor, check, check_batch, windows
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from list_model import crash, shrink

import diskreplay as dr
from diskreplay.store import claims
from diskreplay.store.edit import packing
from diskreplay.store.read import overlays
from diskreplay.store.write import layer_rows

EXAMPLES = int(os.environ.get("DISKREPLAY_EXAMPLES", 12))
EXTRAS = ["latent", "Value", "cost"]
REWARDS = [number / 4 for number in range(0, 200, 3)] + [7, 1000]
LATENTS = [0, *range(3, 200, 6)]

picks = st.lists(st.integers(0, 999), min_size=1, max_size=3)
extras = st.sampled_from([None, None, *EXTRAS])
names = st.sampled_from(["reward", "reward", *EXTRAS])
labels = st.sampled_from([{"success": True}, {"success": False, "note": "ö"}, {"success": None, "task": None}])
has_episodes = precondition(lambda self: self.model.state.visible)


class Undo(Exception):
    pass


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.patch = pytest.MonkeyPatch()
        self.model = None

    @initialize(
        capacity=st.sampled_from([None, None, 30]), compress=st.booleans(), alignment=st.sampled_from([32, 16384])
    )
    def start(self, capacity, compress, alignment):
        shrink(self.patch, 10, alignment)
        self.patch.setattr(claims, "LEASE", 128)
        self.patch.setattr(packing, "COMMIT_STEPS", 16)
        self.patch.setattr(packing, "BATCH_BYTES", 25_000)
        self.patch.setattr(layer_rows, "LEAST_CLEANED_ROWS", 4)
        self.patch.setattr(overlays, "_STAGED_ROWS", 20)
        self.model = Editor(self.folder / "store", capacity, compress=compress)
        self.model.add_episode(6)
        self.record([[False] * 3] * 4, None)
        self.reader = dr.open(self.model.path)
        self.samplers = {}
        self.views = {}
        self.tagged = {}
        self.export = None

    def teardown(self):
        if self.model is not None:
            self.model.store.close()
            self.reader.close()
        self.patch.undo()
        shutil.rmtree(self.folder)

    def positions(self, picks):
        return sorted({pick % len(self.model.state.visible) for pick in picks})

    @invariant()
    def matches(self):
        check(self.model.store, self.model.state)

    @rule(length=st.sampled_from([1, 3, 11]), expert=st.booleans(), task=st.booleans(), extra=extras)
    def add_episode(self, length, expert, task, extra):
        self.model.add_episode(length, expert, {"task": "lift"} if task else None, extra)

    @rule(
        ends=st.lists(st.lists(st.sampled_from([False] * 4 + [True]), min_size=3, max_size=3), max_size=6), extra=extras
    )
    def record(self, ends, extra):
        for own in ends:
            self.model.add_batch(own, extra)

    @has_episodes
    @rule(picks=picks, labels=labels)
    def set_info(self, picks, labels):
        self.model.set_info(self.positions(picks), **labels)

    @has_episodes
    @rule(picks=picks)
    def delete(self, picks):
        self.model.delete(self.positions(picks))

    @precondition(lambda self: self.model.state.deleted)
    @rule(pick=st.integers(0, 99))
    def restore(self, pick):
        self.model.restore([pick % len(self.model.state.deleted)])

    @has_episodes
    @rule(picks=picks, start=st.sampled_from([None, 1, 2, -2]), stop=st.sampled_from([None, 3, -1]))
    def trim(self, picks, start, stop):
        position = self.positions(picks)[0]
        if self.model.state.visible[position].kept[start:stop]:
            self.model.trim(position, start, stop)
        else:
            with pytest.raises(dr.InvalidInput, match="would keep none"):
                self.model.store.trim(position, start, stop)

    @has_episodes
    @rule(picks=picks)
    def mark_expert(self, picks):
        self.model.mark_expert(self.positions(picks))

    @has_episodes
    @rule(name=names, factor=st.integers(1, 9), batch_size=st.sampled_from([None, 7]))
    def derive(self, name, factor, batch_size):
        self.model.derive(name, factor, batch_size)

    @rule(name=names, rounds=st.lists(st.lists(st.integers(0, 60), max_size=12), max_size=5), flush=st.booleans())
    def update(self, name, rounds, flush):
        for number, own in enumerate(rounds):
            self.model.update(name, own, 1000 * number)
            if flush:
                self.model.store.flush()

    @precondition(lambda self: self.model.state.extras)
    @rule(pick=st.integers(0, 9), new=st.sampled_from(EXTRAS))
    def rename_or_drop_extra(self, pick, new):
        held = sorted(self.model.state.extras)
        old = held[pick % len(held)]
        self.model.drop_extra(old) if new in held else self.model.rename_extra(old, new)

    @precondition(lambda self: self.model.state.image)
    @rule(drop=st.sampled_from([False, False, True]))
    def rename_or_drop_image(self, drop):
        self.model.rename_image(None if drop else "wrist" if self.model.state.image == "image" else "image")

    @rule(name=st.sampled_from(["one", "two", "../three"]))
    def tag_or_untag(self, name):
        self.tagged.pop(name, None)
        if name in self.model.tags:
            self.model.untag(name)
        else:
            self.model.tag(name)
            self.tagged[name] = dr.open(self.model.path, at=name), self.model.store.fingerprint()
        assert self.model.store.tags == list(self.model.tags)

    @precondition(lambda self: self.model.tags)
    @rule(pick=st.integers(0, 9))
    def revert(self, pick):
        name = list(self.model.tags)[pick % len(self.model.tags)]
        self.model.revert(name)
        assert self.model.store.fingerprint() == self.tagged[name][1]

    @precondition(lambda self: self.model.before_edits)
    @rule(count=st.integers(1, 3))
    def undo(self, count):
        for _ in self.model.before_edits[:count]:
            undoable = [entry["number"] for entry in self.model.store.history() if entry["undoable"]]
            if not undoable:  # a third derive of one field has made the first final
                with pytest.raises(dr.InvalidInput, match="last 2 derives"):
                    self.model.store.undo()
                return
            self.model.undo()
            assert self.model.store.history()[-1]["details"]["entry"] == undoable[-1]
            self.matches()
            self.sample(own=False)

    @precondition(lambda self: self.model.tags)
    @rule(copied=st.booleans())
    def read_tags(self, copied):
        if copied:
            self.model.store.flush()
            dr.copy(self.model.path, self.folder / "copy", with_hidden=True)
            verdict = dr.verify(self.folder / "copy")
            assert verdict, verdict.problems
        for name, (stays_open, fingerprint) in self.tagged.items():
            with dr.open(self.folder / ("copy" if copied else "store"), at=name) as opened:
                for view in opened, stays_open:
                    check(view, self.model.tags[name])
                    assert view.fingerprint() == fingerprint

    @rule()
    def compact(self):
        self.model.compact()
        self.verify()

    @rule()
    def verify(self):
        self.model.store.flush()
        verdict = dr.verify(self.model.path)
        assert verdict, verdict.problems
        assert verdict.steps == len(self.model.store)

    @has_episodes
    @rule(picks=picks, fails=st.booleans())
    def transaction(self, picks, fails):
        model = self.model
        model.store.flush()
        before = model.snapshot()
        with suppress(Undo), model.store.transaction():
            model.add_episode(3)
            model.set_info([-1], success=True)
            model.update("reward", picks, 7)
            model.delete(self.positions(picks))
            check(model.store, model.state)
            self.reader.refresh()
            check(self.reader, before)
            if fails:
                raise Undo
        model.before_edits = []
        if fails:
            model.state = before
            model.cut()

    @rule(killed=st.booleans())
    def reopen(self, killed):
        self.model.store.flush()
        crash(self.model.store) if killed else self.model.store.close()
        self.model.open()

    @rule()
    def follow(self):
        self.model.store.flush()
        self.reader.refresh()
        check(self.reader, self.model.state)

    @rule(own=st.booleans())
    def sample(self, own):
        if not own:
            self.model.store.flush()
        view = self.model.store if own else self.reader
        state = self.model.state
        if view not in self.samplers:
            self.samplers[view] = (
                dr.Sampler(view, 32, seed=0, transforms=[dr.Returns(1)], prefetch=1),
                dr.Sampler(view, 32, seed=0, select=dr.Prioritized()),
                dr.Sampler(view, 999, seed=0, select=dr.Epochs(), shape=dr.Windows(2, stride=2), fields=["action"]),
            )
        *steps, strided = self.samplers[view]
        for sampler in steps:
            assert sampler.available == sum(len(episode.kept) for episode in state.visible)
            if state.visible:
                check_batch(sampler.sample(), state)
        expected = windows(state, 2, 2)
        assert strided.available == len(expected)
        if expected:
            assert sorted(window for batch in strided for window in batch["action"].tolist()) == expected

    @rule(own=st.booleans())
    def look_through_open_views(self, own):
        """Views and their samplers stay open from their first use on, whatever is edited."""
        self.model.store.flush()
        source = self.model.store if own else self.reader
        source.refresh()
        if source not in self.views:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a name may be unknown so far
                views = source.where(success=True), source.where(reward=REWARDS), source.where(latent=LATENTS)
            self.views[source] = [(view, dr.Sampler(view, 16, seed=0, select=dr.Prioritized())) for view in views]
        state = self.model.state
        steps = [(episode, step) for episode in state.visible for step in episode.kept]
        expected = (
            {step.id for episode, step in steps if episode.shown_info.get("success")},
            {step.id for _, step in steps if step.values["reward"] in REWARDS},
            {step.id for _, step in steps if "latent" in state.extras and step.values.get("latent", 0) in LATENTS},
        )
        for (view, sampler), ids in zip(self.views[source], expected, strict=True):
            assert len(view) == sampler.available == len(ids)
            if ids:
                batch = sampler.sample()
                check_batch(batch, state)
                assert set(batch["id"].tolist()) <= ids

    @rule()
    def read_on(self):
        """A reading that has begun gives the values of its start, or says that it cannot."""
        if self.export is None:
            self.model.store.flush()
            rewards = [step.values["reward"] for episode in self.model.state.visible for step in episode.kept]
            self.export = self.reader.blocks(["reward"], max_bytes=600), rewards
        blocks, rewards = self.export
        self.reader.refresh()
        try:
            block = next(blocks, None)
        except dr.StorageError:
            self.export = None
            return
        if block is None:
            assert not rewards
            self.export = None
        else:
            assert block.data["reward",].tolist() == rewards[: len(block)]
            del rewards[: len(block)]


@pytest.mark.parametrize("examples", [3, pytest.param(EXAMPLES, marks=pytest.mark.sweep)])
def test_edited_store_matches_a_list(examples):
    run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=30))
