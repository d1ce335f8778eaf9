"""Random sequences of every kind of write, checked against a list after each one."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from list_model import CUT, OPEN, TERMINATED, TRUNCATED, Recorder, check, check_batch, shrink

import diskreplay as dr

EXAMPLES = int(os.environ.get("DISKREPLAY_EXAMPLES", 15))

ends = st.sampled_from([OPEN, OPEN, OPEN, TERMINATED, TRUNCATED])
rarely = st.sampled_from([False, False, False, True])
infos = st.sampled_from([None, None, {"task": "öffnen"}, {"task": "push", "score": 2}, {"score": 0.5}])
extras = st.sampled_from([None, None, None, "log_prob", "Value"])
capacities = st.sampled_from([None, None, 1, 7, 25])
lengths = st.sampled_from([1, 2, 3, 8, 23])


def call(name, **arguments):
    return st.tuples(st.just(name), st.fixed_dictionaries(arguments))


def batches(envs):
    return call(
        "add_batch",
        ends=st.lists(st.one_of(ends, ends, st.none()), min_size=envs, max_size=envs),
        expert=rarely,
        infos=st.none() | st.lists(infos, min_size=envs, max_size=envs),
        extra=extras,
        jumps=st.sets(st.integers(0, 12), max_size=1),
    )


writes = st.lists(
    st.one_of(
        call("add", end=ends, expert=rarely, info=infos, extra=extras, jump=rarely),
        call("add"),
        st.sampled_from([1, 2, 3, 5]).flatmap(batches),
        call("add_batch", ends=st.just([OPEN] * 3)),
        call(
            "add_episode",
            length=lengths,
            end=st.sampled_from([TERMINATED, TRUNCATED, CUT]),
            expert=rarely,
            info=infos,
            extra=extras,
            final=st.booleans(),
        ),
        call("add_block", lengths=st.lists(lengths, min_size=1, max_size=3), end=ends, expert=rarely, info=infos),
    ),
    min_size=1,
    max_size=6,
)


class Undo(Exception):
    pass


class Machine(RuleBasedStateMachine):
    def __init__(self, kind):
        super().__init__()
        self.folder, self.patch, self.rings = Path(tempfile.mkdtemp()), pytest.MonkeyPatch(), kind.name != "hdf5"
        self.model, self.opened = Recorder(self.folder / f"store{kind.suffix}", **kind.options), []

    @initialize(slots=st.sampled_from([4, 10, 25]), alignment=st.sampled_from([32, 16 << 10]), capacity=capacities)
    def start(self, slots, alignment, capacity):
        shrink(self.patch, slots, alignment)
        self.model.open(capacity if self.rings else None)
        self.reader, self.samplers = dr.open(self.model.path), {}

    def teardown(self):
        if self.model.store is not None:
            self.model.store.close()
            self.reader.close()
        self.patch.undo()
        shutil.rmtree(self.folder)

    @rule(writes=writes)
    def write_and_look(self, writes):
        for name, arguments in writes:
            getattr(self.model, name)(**arguments)
            self.model.check()

    @rule(writes=writes)
    def write(self, writes):
        for name, arguments in writes:
            getattr(self.model, name)(**arguments)

    @rule(writes=writes, fails=st.booleans(), look=st.booleans())
    def transaction(self, writes, fails, look):
        attrs = self.model.store.attrs
        with suppress(Undo), self.model.transaction():
            (self.write_and_look if look else self.write)(writes)
            self.model.store.update_attrs({"steps": len(self.model.steps)})
            self.reader.refresh()
            check(self.reader, self.model.visible(self.model.flushed))
            if fails:
                raise Undo
        assert self.model.store.attrs == (attrs if fails else {"steps": len(self.model.steps)})
        self.model.check()

    @rule(envs=st.none() | st.lists(st.integers(0, 5), max_size=2))
    def cut(self, envs):
        self.model.cut(envs)
        self.model.check()

    @rule()
    def flush(self):
        self.model.flush()
        self.model.check()
        self.reader.refresh()
        assert self.reader.episodes["end"].tolist() == self.model.store.episodes["end"].tolist()

    @precondition(lambda self: self.rings)
    @rule()
    def clear(self):
        self.model.clear()
        self.model.check()

    @rule()
    def crash(self):
        self.model.crash()
        self.model.check()

    @rule(capacity=capacities)
    def reopen(self, capacity):
        self.model.close()
        self.model.open(capacity if self.rings else None)
        self.model.check()

    @rule()
    def follow(self):
        self.reader.refresh()
        reach = self.model.reach(self.reader)
        try:
            check(self.reader, self.model.visible(reach))
        except AssertionError:
            if self.model.reach(self.reader) == reach:
                raise
            self.follow()  # A background commit has landed meanwhile, and `blocks` has moved the reader on to it.

    @rule(own=st.booleans())
    def sample(self, own):
        if not own:
            self.model.flush()
        view = self.model.store if own else self.reader
        if view not in self.samplers:
            self.samplers[view] = dr.Sampler(view, batch_size=32, seed=0)
        steps = [step for step in self.model.visible() if step.final or step.end == TERMINATED]
        assert self.samplers[view].available == len(steps)
        if steps:
            check_batch(self.samplers[view].sample(), steps)


def test_store_matches_a_list(kind):
    run_state_machine_as_test(lambda: Machine(kind), settings=settings(max_examples=EXAMPLES, stateful_step_count=30))
