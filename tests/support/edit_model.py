"""A store and a plain list of episodes, recorded and edited side by side."""

import copy
from dataclasses import dataclass, field
from functools import wraps
from itertools import count

import numpy as np
from list_model import observe

import diskreplay as dr

TEXT = "subtask"
"""The one extra that is edited to strings."""


def as_given(name, numbers):
    """The values that stand for these numbers in an extra or the reward."""
    return np.array([f"part {number:g}" for number in numbers]) if name == TEXT else np.asarray(numbers)


def values_of(steps, name):
    return [step.values.get(name, "" if name == TEXT else 0) for step in steps]


@dataclass
class Step:
    number: int
    """Its action. Its observation is made from this too, and its next observation from `following`."""
    following: int
    id: int
    values: dict
    """Its reward and extras, by name. One that is absent reads as zero."""
    evicted: bool = False
    trimmed: bool = False


@dataclass
class Episode:
    expert: bool
    steps: list = field(default_factory=list)
    end: str = "open"
    info: dict = field(default_factory=dict)
    labels: dict = field(default_factory=dict)
    deleted: bool = False
    lost_tail: bool = False
    origin: int = 0
    id: int | None = None

    @property
    def kept(self):
        return [step for step in self.steps if not step.evicted and not step.trimmed]

    @property
    def shown_end(self):
        return "truncated" if self.lost_tail else self.end

    @property
    def shown_info(self):
        return {name: value for name, value in (self.info | self.labels).items() if value is not None}


@dataclass
class State:
    episodes: list = field(default_factory=list)
    ring: list = field(default_factory=list)
    """The online steps that take up room, in the order they were added."""
    image: str | None = "image"
    """What the observation's image is called."""
    extras: set = field(default_factory=set)

    @property
    def visible(self):
        return [episode for episode in self.episodes if episode.kept and not episode.deleted]

    @property
    def deleted(self):
        return [episode for episode in self.episodes if episode.kept and episode.deleted]

    def observe(self, numbers):
        observation = observe(numbers)
        image = observation.pop("image")
        return observation | ({self.image: image} if self.image else {})


def undoable(edit):
    """Remember the state before an edit. The model goes back to it only while nothing has been added or updated."""

    @wraps(edit)
    def remembered(model, *arguments, **keywords):
        before = model.snapshot()
        entries = len(model.store.history())
        edit(model, *arguments, **keywords)
        if len(model.store.history()) > entries:
            model.before_edits = [*model.before_edits, before]

    return remembered


class Editor:
    """Each method makes one call of the store, and then the same change to `state`."""

    def __init__(self, path, capacity=None, **options):
        self.path = path
        self.capacity = capacity
        self.options = options
        self.state = State()
        self.tags = {}
        self.before_edits = []
        self._numbers = count(1)
        self.open()

    def open(self):
        self.store = dr.open(self.path, "a", capacity=self.capacity, **self.options)
        self.cut()

    def cut(self):
        self._envs = {}
        for episode in self.state.episodes:
            episode.end = "cut" if episode.end == "open" else episode.end

    def _end(self, episode):
        """An episode that loses its tail takes no more steps."""
        self._envs = {env: own for env, own in self._envs.items() if own and own[0] is not episode}
        episode.end = "cut" if episode.end == "open" else episode.end

    def snapshot(self):
        return copy.deepcopy(self.state)

    def add_episode(self, length=5, expert=False, info=None, extra=None):
        numbers = [next(self._numbers) for _ in range(length + 1)]
        actions = np.array(numbers[:-1])
        extras = {extra: actions * 3.0} if extra else {}
        observations = self.state.observe(numbers)
        ids = self.store.add_episode(observations, actions, actions / 4, True, expert=expert, info=info, **extras)
        episode = Episode(expert, end="terminated", info=info or {})
        self.state.episodes.append(episode)
        for number, following, id in zip(numbers, numbers[1:], ids.tolist(), strict=False):
            self._added(episode, number, following, id, extra)

    def add_batch(self, ends=(False, False, False), extra=None):
        """A step of each env, of which those in `ends` are truncated."""
        going = [self._envs.get(env) for env in range(len(ends))]
        numbers = np.array([own[1] if own else next(self._numbers) for own in going])
        nexts = np.array([next(self._numbers) for _ in ends])
        extras = {extra: numbers * 3.0} if extra else {}
        now, then = self.state.observe(numbers), self.state.observe(nexts)
        ids = self.store.add_batch(now, numbers, numbers / 4, then, False, np.array(ends), **extras)
        for env, own in enumerate(going):
            episode = own[0] if own else Episode(False)
            if not own:
                self.state.episodes.append(episode)
            self._added(episode, int(numbers[env]), int(nexts[env]), int(ids[env]), extra)
            episode.end = "truncated" if ends[env] else "open"
            self._envs[env] = None if ends[env] else (episode, int(nexts[env]))

    @undoable
    def set_info(self, positions, **labels):
        chosen = self._at(positions)
        self.store.set_info(positions, **labels)
        for episode in chosen:
            episode.labels |= labels

    @undoable
    def delete(self, positions):
        chosen = self._at(positions)
        ids = self.store.episodes["id"][positions].tolist()
        self.store.delete(positions)
        for episode, id in zip(chosen, ids, strict=True):
            episode.deleted = True
            episode.id = id
            self._end(episode)

    @undoable
    def restore(self, positions):
        """These count among the deleted episodes."""
        chosen = [self.state.deleted[position] for position in positions]
        self.store.restore([episode.id for episode in chosen])
        for episode in chosen:
            episode.deleted = False

    @undoable
    def trim(self, position, start, stop):
        (episode,) = self._at([position])
        before = episode.kept
        self.store.trim(position, start, stop)
        kept = before[start:stop]
        if kept[0] is not before[0]:
            episode.origin = episode.steps.index(kept[0])
        if kept[-1] is not before[-1]:
            episode.lost_tail = True
            self._end(episode)
        for step in before:
            step.trimmed = step not in kept

    @undoable
    def mark_expert(self, positions):
        chosen = [episode for episode in self._at(sorted(set(positions))) if not episode.expert]
        ids = self.store.mark_expert(positions)
        assert len(ids) == len(chosen)
        for episode, id in zip(chosen, ids.tolist(), strict=True):
            batch = next(iter(dr.Sampler(self.store.select_ids(id), 999, select=dr.Epochs(), fields=["id", "action"])))
            step_ids = dict(zip(batch["action"].tolist(), batch["id"].tolist(), strict=True))
            steps = [Step(own.number, own.following, step_ids[own.number], dict(own.values)) for own in episode.kept]
            end = "cut" if episode.shown_end == "open" else episode.shown_end
            lost = episode.steps.index(episode.kept[0]) - episode.origin
            info = episode.shown_info | ({"evicted_steps": lost} if lost else {})
            self.state.episodes.append(Episode(True, steps, end, info))
            episode.origin = len(episode.steps)
            for step in episode.steps:
                step.trimmed = True

    @undoable
    def derive(self, name, factor, batch_size=None):
        def function(batch):
            return as_given(name, batch["action"] * float(factor) + batch["next_observation"]["state"][:, 0])

        self.store.derive(name, function, ["action", "next_observation/state"], batch_size=batch_size)
        self.state.extras |= {name} - {"reward"}
        for step in self._steps():
            step.values[name] = as_given(name, [step.number * factor + step.following]).item()

    def update(self, name, picks, value):
        """`picks` choose among all steps that were ever added, so some may be gone."""
        self.before_edits = []
        steps = self._steps()
        chosen = [steps[pick % len(steps)] for pick in picks]
        values = as_given(name, value + np.arange(len(chosen), dtype=float))
        self.store.update([step.id for step in chosen], **{name: values})
        self.state.extras |= {name} - {"reward"}
        for step, own in zip(chosen, values.tolist(), strict=True):
            step.values[name] = own

    @undoable
    def rename_extra(self, old, new):
        self.store.rename(old, new)
        self.state.extras = self.state.extras - {old} | {new}
        for step in self._steps():
            step.values[new] = step.values.pop(old, 0)

    @undoable
    def drop_extra(self, name):
        self.store.drop(name)
        self.state.extras -= {name}
        for step in self._steps():
            step.values.pop(name, None)

    @undoable
    def rename_image(self, new):
        """None drops it."""
        old = f"observation/{self.state.image}"
        self.store.rename(old, f"observation/{new}") if new else self.store.drop(old)
        self.state.image = new
        self.cut()

    def compact(self):
        self.store.compact()
        self.before_edits = []
        self.cut()
        for episode in self.state.episodes:
            for step in episode.steps if episode.deleted else ():
                step.trimmed = True
        self.state.ring = [step for step in self.state.ring if not step.trimmed]

    def tag(self, name):
        self.store.tag(name)
        self.tags = self.tags | {name: self.snapshot()}

    def untag(self, name):
        self.store.untag(name)
        self.tags = {own: kept for own, kept in self.tags.items() if own != name}

    @undoable
    def revert(self, name):
        self.store.revert(name)
        self.state = copy.deepcopy(self.tags[name])
        self.cut()

    def undo(self):
        self.store.undo()
        *self.before_edits, state = self.before_edits
        self.state = copy.deepcopy(state)
        self.store.cut()
        self.cut()

    def _at(self, positions):
        return [self.state.visible[position] for position in positions]

    def _steps(self):
        return [step for episode in self.state.episodes for step in episode.steps]

    def _added(self, episode, number, following, id, extra):
        values = {"reward": number / 4} | ({extra: number * 3} if extra else {})
        step = Step(number, following, id, values, trimmed=episode.lost_tail)
        episode.steps.append(step)
        self.before_edits = []
        self.state.extras |= {extra} - {None}
        if not episode.expert:
            self.state.ring.append(step)
            if self.capacity and len(self.state.ring) > self.capacity:
                self.state.ring.pop(0).evicted = True


def check(view, state):
    """Assert that the index, the blocks and single episodes all give `state`. Open and cut count as one."""
    episodes = state.visible
    assert len(view) == sum(len(episode.kept) for episode in episodes)
    assert len(view.expert) == sum(len(episode.kept) for episode in episodes if episode.expert)
    assert {key[0] for key in view.fields} - {"observation", "action", "reward"} == state.extras
    _check_table(view.episodes, episodes)
    if isinstance(view, dr.Store):
        _check_table(view.deleted, state.deleted)

    pieces = [piece for block in view.blocks() for piece in block.pieces()]
    assert len(pieces) == len(episodes)
    for position, (piece, episode) in enumerate(zip(pieces, episodes, strict=True)):
        steps = episode.kept
        observations = state.observe([step.number for step in steps] + [steps[-1].following])
        assert {key[1] for key in piece.data if key[0] == "observation"} == set(observations)
        for name, rows in observations.items():
            assert np.array_equal(piece.data["observation", name], rows)
        assert piece.data["action",].tolist() == [step.number for step in steps]
        for name in "reward", *state.extras:
            assert piece.data[name,].tolist() == values_of(steps, name)
        assert piece.flags()[1][-1] == (episode.shown_end == "truncated")
        assert view.episode_info(position) == episode.shown_info


def matches(view, state):
    try:
        check(view, state)
    except AssertionError:
        return False
    return True


def check_batch(batch, state):
    """Assert that each row of a batch of single steps is a visible step, as edited."""
    found = {step.number: (episode, step) for episode in state.visible for step in episode.kept}
    pairs = [found[number] for number in batch["action"].tolist()]
    steps = [step for _, step in pairs]
    ends = [episode.shown_end if step is episode.kept[-1] else None for episode, step in pairs]
    np.testing.assert_equal(batch["observation"], state.observe([step.number for step in steps]))
    np.testing.assert_equal(batch["next_observation"], state.observe([step.following for step in steps]))
    assert batch["id"].tolist() == [step.id for step in steps]
    assert batch["step"].tolist() == [episode.steps.index(step) - episode.origin for episode, step in pairs]
    assert batch["terminated"].tolist() == [end == "terminated" for end in ends]
    assert batch["truncated"].tolist() == [end == "truncated" for end in ends]
    for name in "reward", *state.extras:
        assert batch[name].tolist() == values_of(steps, name)
    if "return" in batch:
        tails = [episode.kept[episode.kept.index(step) :] for episode, step in pairs]
        assert batch["return"].tolist() == [sum(step.values["reward"] for step in tail) for tail in tails]


def windows(state, length, stride):
    """The actions of every window that there is."""
    return sorted(
        [step.number for step in episode.kept[first : first + length]]
        for episode in state.visible
        for first in range(len(episode.kept) - length + 1)
        if (episode.steps.index(episode.kept[first]) - episode.origin) % stride == 0
    )


def _check_table(table, episodes):
    assert table["length"].tolist() == [len(episode.kept) for episode in episodes]
    assert table["return"].tolist() == [sum(step.values["reward"] for step in episode.kept) for episode in episodes]
    assert table["expert"].tolist() == [episode.expert for episode in episodes]
    ends = [episode.shown_end.replace("open", "cut") for episode in episodes]
    assert [end.replace("open", "cut") for end in table["end"]] == ends
    assert table.has("success").tolist() == ["success" in episode.shown_info for episode in episodes]
    if "success" in table:
        assert table["success"].tolist() == [episode.shown_info.get("success") for episode in episodes]
