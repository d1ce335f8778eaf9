"""d3rlpy: a store or a view as the dataset that `fit` takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType, NotEnoughData, UnknownKey
from diskreplay.optional import require
from diskreplay.sampling.fill.batch_spec import require_worked_out
from diskreplay.sampling.sampler import Sampler
from diskreplay.sampling.shapes import Transitions
from diskreplay.sampling.transform import Batch
from diskreplay.store.schema import STRINGS
from diskreplay.store.selection import Selection
from diskreplay.store.view import View, handle_of, selection_of
from diskreplay.tree import flatten, name_of, nest

require("d3rlpy", "d3rlpy")

from d3rlpy import ActionSpace, dataset  # noqa: E402

__all__ = ["ReplayBuffer"]

_STORED = ("observation", "action", "reward", "terminated")
_SAMPLED = (*_STORED, "next_observation", "next_action", "has_next", "n_steps", "episode", "step")
_REFUSED = {
    "select": "d3rlpy draws evenly, and reports no errors for priorities.",
    "fields": "d3rlpy fixes what a batch holds.",
    "transforms": "d3rlpy's scalers and evaluators read whole episodes, and would not see them. Use its scalers.",
    "image_size": "d3rlpy's scalers and evaluators read whole episodes, and would not see it.",
}
_MOST_DRAWS = 1000


class ReplayBuffer:
    """What d3rlpy's `fit` takes as its dataset. Batches come from a sampler, and episodes are read one at a time.

    A row equals d3rlpy's own for that step. As there, a terminal step's next observation and action are zero, and a
    step whose next action is unknown, at the end of an episode that did not terminate, is not drawn.

    Scalers and evaluators read whole episodes, also from a view that chooses steps. Frame stacks, a `Mix` and
    `fit_online` are refused. With `n_step`, a step whose sum reaches a final observation without terminating is not
    drawn.

    Args:
        source: A store or a view. Integer actions are discrete. A nested observation becomes a list of its arrays, in
            the order of `source.fields`.
        **options: Those of `Sampler`, but for `select`, `fields`, `transforms` and `image_size`. `shape` may be
            `Transitions(n_step, gamma)`, with the algorithm's own gamma.

    Attributes:
        sampler: The sampler, for its `state_dict` and its settings.

    Example:
        ```python
        d3rlpy.algos.IQLConfig().create().fit(ReplayBuffer(dr.open("walker.zarr"), seed=0), n_steps=500_000)
        ```
    """

    def __init__(self, source: View, **options: Any):
        if not isinstance(source, View):
            raise InvalidType(f"the source is {type(source).__name__}. Give a store or a view.")
        for name, reason in _REFUSED.items():
            if options.pop(name, None) is not None:
                raise InvalidInput(f"leave out {name}: {reason}")
        shape = options.get("shape") or Transitions()
        if not isinstance(shape, Transitions) or shape != Transitions(shape.n_step, shape.gamma):
            raise InvalidInput(f"shape is {shape!r}. For d3rlpy give Transitions with only n_step and gamma.")
        if not len(source):
            raise NotEnoughData(f"{source.path} has no steps here, and d3rlpy needs their shapes. Add some first.")
        if ("action",) not in source.fields:
            raise InvalidInput(f"the actions of {source.path} are nested. d3rlpy needs one array: derive that first.")
        texts = [name_of(key) for key, row in source.fields.items() if key[0] == "observation" and row.dtype == STRINGS]
        if texts:
            dropping = " ".join(f"--drop-field {name}" for name in texts)
            raise InvalidInput(
                f"the observations of {source.path} hold text, and d3rlpy takes only numbers. Make a store without it: "
                f"diskreplay resample STORE -o NEW {dropping}"
            )
        require_worked_out(source, "next_action", "has_next", "n_steps")

        self.source = source
        self.sampler = Sampler(source, 256, fields=_SAMPLED, **options)
        self.trajectory_slicer = partial(_between_ends, dataset.BasicTrajectorySlicer())
        picker = dataset.MultiStepTransitionPicker(shape.n_step, shape.gamma)
        self.transition_picker = partial(_between_ends, picker if shape.n_step > 1 else dataset.BasicTransitionPicker())
        self.dataset_info = _describe(source)

    @property
    def episodes(self) -> Sequence[Any]:
        """d3rlpy's episodes. Each is read when it is indexed, and a slice reads nothing."""
        return _OnDemand(partial(_episode, self.source), range(self.source.num_episodes))

    @property
    def transition_count(self) -> int:
        episodes = self.source.episodes
        return int((episodes["length"] - (episodes["end"] != "terminated")).sum())

    def size(self) -> int:
        return self.source.num_episodes

    def sample_transition_batch(self, batch_size: int) -> Any:
        batch = self._draw(batch_size)
        ended = batch["terminated"]
        if ended.any():
            for name in "next_observation", "next_action":
                for rows in flatten(batch[name]).values():
                    rows[ended] = 0
        return dataset.TransitionMiniBatch(
            observations=_listed(batch["observation"], np.float32),
            actions=_rows(batch["action"], np.float32),
            rewards=_rows(batch["reward"], np.float32),
            next_observations=_listed(batch["next_observation"], np.float32),
            next_actions=_rows(batch["next_action"], np.float32),
            terminals=_rows(ended, np.float32),
            intervals=_rows(batch["n_steps"], np.float32),
            transitions=_OnDemand(lambda row: self.transition_picker(*self._locate(batch, row)), range(batch_size)),
        )

    def sample_transition(self) -> Any:
        return self.sample_transition_batch(self.sampler.batch_size).transitions[0]

    def sample_trajectory_batch(self, batch_size: int, length: int) -> Any:
        """For Decision Transformers. It reads each row's whole episode, which its returns to go depend on."""
        batch = self._draw(batch_size)
        slices = [self.trajectory_slicer(*self._locate(batch, row), length) for row in range(batch_size)]
        return dataset.TrajectoryMiniBatch.from_partial_trajectories(slices)

    def sample_trajectory(self, length: int) -> Any:
        return self.trajectory_slicer(*self._locate(self._draw(self.sampler.batch_size), 0), length)

    def append(self, *step: Any) -> None:
        raise InvalidInput(
            "this buffer only reads, so fit_online and collect cannot fill it. Record with "
            "diskreplay.integrations.gymnasium.Record, and train with fit."
        )

    def _draw(self, batch_size: int) -> Batch:
        """A row with no next action is replaced by the same row of another batch, which keeps `expert_ratio`."""
        if batch_size != self.sampler.batch_size:
            self.sampler.batch_size = batch_size
        batch = self.sampler.sample()
        for _ in range(_MOST_DRAWS):
            is_whole = batch["has_next"] | batch["terminated"]
            if is_whole.all():
                return batch
            lacking = np.flatnonzero(~is_whole)
            other = flatten(self.sampler.sample())
            for key, rows in flatten(batch).items():
                rows[lacking] = other[key][lacking]
        raise NotEnoughData(
            f"hardly any step of {self.source.path} has a next action or terminates, and d3rlpy needs one of the two. "
            "Use longer episodes, or a smaller n_step."
        )

    def _locate(self, batch: Batch, row: int) -> tuple[Any, int]:
        """The episode of a batch's row, and the row's index in it."""
        view = self.source.select_ids([batch["episode"][row]])
        with handle_of(view).lock:
            firsts = view.episodes.evicted_steps()
            if not len(firsts) or firsts[0] > batch["step"][row]:
                raise UnknownKey(
                    f"that step has gone from {view.path} since it was drawn. Use a batch at once, or open a tag."
                )
            return _episode(view, 0), int(batch["step"][row] - firsts[0])


@dataclass(frozen=True)
class _Episode(dataset.Episode):
    inner_ends: tuple[int, ...] = ()
    """The steps before the last that are terminal. d3rlpy's own episodes have none."""


class _OnDemand(Sequence[Any]):
    """A sequence whose items are made when they are asked for."""

    def __init__(self, make: Callable[[int], Any], numbers: range):
        self._make = make
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _OnDemand(self._make, self._numbers[index])
        return self._make(self._numbers[index])


def _episode(view: View, position: int) -> _Episode:
    stored = view.episode(position, _STORED)
    terminated = stored["terminated"]
    observations = nest({key: rows[: len(terminated)] for key, rows in flatten(stored["observation"]).items()})
    return _Episode(
        observations=_listed(observations),
        actions=_rows(stored["action"]),
        rewards=_rows(stored["reward"]),
        terminated=bool(terminated[-1]),
        inner_ends=tuple(np.flatnonzero(terminated[:-1]).tolist()),
    )


def _between_ends(read: Any, episode: Any, index: int, *length: int) -> Any:
    """Have d3rlpy's picker or slicer see an episode that starts and ends at the terminal steps around this one."""
    ends = getattr(episode, "inner_ends", ())
    if not ends:
        return read(episode, index, *length)
    start = max((end + 1 for end in ends if end < index), default=0)
    stop = min((end + 1 for end in ends if end >= index), default=episode.size())
    observations = dataset.slice_observations(episode.observations, start, stop)
    is_terminated = episode.terminated or stop < episode.size()
    stretch = dataset.Episode(observations, episode.actions[start:stop], episode.rewards[start:stop], is_terminated)
    return read(stretch, index - start, *length)


def _describe(view: View) -> Any:
    first = _episode(view, 0)
    is_discrete = first.actions.dtype.kind in "biu"
    if is_discrete and first.actions.shape[1:] != (1,):
        raise InvalidInput(
            f"each action of {view.path} is several integers. d3rlpy needs one integer, or floats: derive those first."
        )
    own = selection_of(view)
    whole_episodes = View(Selection(own.handle, own.segments, view.episodes["id"]))
    return dataset.DatasetInfo(
        observation_signature=first.observation_signature,
        action_signature=first.action_signature,
        reward_signature=first.reward_signature,
        action_space=ActionSpace.DISCRETE if is_discrete else ActionSpace.CONTINUOUS,
        action_size=int(whole_episodes.stats("action")["max"].max()) + 1 if is_discrete else first.actions.shape[1],
    )


def _rows(values: np.ndarray, dtype: Any = None) -> np.ndarray:
    """d3rlpy gives even a lone number an axis of its own."""
    return np.asarray(values[:, None] if values.ndim == 1 else values, dtype)


def _listed(observation: Any, dtype: Any = None) -> Any:
    if not isinstance(observation, Mapping | tuple):
        return _rows(observation, dtype)
    arrays = [_rows(rows, dtype) for rows in flatten(observation).values()]
    return arrays if len(arrays) > 1 else arrays[0]
