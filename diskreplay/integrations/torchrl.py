"""TorchRL: a store in place of a `TensorDictReplayBuffer`."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInput, InvalidType, NotEnoughData
from diskreplay.optional import require
from diskreplay.sampling.fill.batch_spec import require_worked_out
from diskreplay.sampling.fill.kernels import ADDRESS
from diskreplay.sampling.fill.plan import Plan
from diskreplay.sampling.prioritized import Prioritized
from diskreplay.sampling.sampler import Sampler
from diskreplay.sampling.shapes import Transitions, Windows
from diskreplay.sampling.transform import Batch, Found, Transform, replaced
from diskreplay.store.store import Store
from diskreplay.store.view import View, handle_of
from diskreplay.tree import Key, name_of, nest

tensordict = require("tensordict", "torchrl")
torch = require("torch", "torchrl")

__all__ = ["ReplayBuffer"]

_OUTCOMES = ("reward", "done", "terminated", "truncated")
_OF_A_SAMPLE = ("index", "priority_weight")


class ReplayBuffer:
    """Takes and gives TensorDicts in TorchRL's layout, and keeps their steps in a store.

    A key that is both at the root and under "next" is part of the observation, and is stored once. The other keys
    become extras. A sample has "index", with the steps' ids, and with `Prioritized` it has "priority_weight".

    "reward", "done", "terminated" and "truncated" are kept only under "next". This is no subclass of TorchRL's buffer,
    and has no `append_transform`: call the transform on the sample. `extend` adds step by step, and is slower than
    TorchRL's copy of a block.

    Args:
        store: A store, or a view if nothing is added.
        batch_size: The number of items in a sample.
        priority_key: Where `update_tensordict_priority` and `extend` find the errors.
        device: Where samples go.
        **options: Those of `Sampler`. With `shape=dr.Windows(length)` a sample is `[batch_size, length]` slices, with a
            "mask". With `Transitions(n_step)` it has "steps_to_next_obs", which TorchRL's value estimators discount by.

    Example:
        ```python
        buffer = ReplayBuffer(dr.open("run.zarr", "a", capacity=1_000_000), 256, select=dr.Prioritized())
        buffer.extend(env.rollout(200, policy))
        sample = buffer.sample()
        losses = loss_module(sample)
        buffer.update_tensordict_priority(sample)
        ```
    """

    def __init__(
        self, store: View, batch_size: int, *, priority_key: str = "td_error", device: Any = None, **options: Any
    ):
        checked = Sampler(store, batch_size, **options)
        if not isinstance(store, View) or not isinstance(checked.shape, Transitions | Windows):
            raise InvalidType("TorchRL's buffer takes a store or a view, and the shape Transitions or Windows.")
        if isinstance(checked.shape, Windows) and checked.shape.columns():
            raise InvalidInput("every key of a TensorDict has all the rows of a slice. Leave out lengths and rows.")
        self.store = store
        self.batch_size = batch_size
        self.priority_key = priority_key
        self.device = device
        self._is_summed = isinstance(checked.shape, Transitions) and checked.shape.n_step > 1
        self._is_prioritized = isinstance(checked.select, Prioritized)
        self._options = options | {"fields": checked.fields, "transforms": checked.transforms}
        self._sampler: Sampler | None = None
        self._sampled: list[Key] = []
        """The fields that the store had when the sampler was made."""

    @property
    def sampler(self) -> Sampler:
        """The sampler. It is made on first use, and goes on as a new one when the store gains a field."""
        keys = list(handle_of(self.store).rows.manifest.fields)
        if self._sampler is None or keys != self._sampled:
            self._sampler = self._next_sampler()
            self._sampled = keys
        if self._sampler.batch_size != self.batch_size:
            self._sampler.batch_size = self.batch_size
        return self._sampler

    def _next_sampler(self) -> Sampler:
        if not len(self.store):
            raise NotEnoughData(f"{self.store.path} has no steps yet. Extend the buffer first.")
        options: dict[str, Any] = dict(self._options)
        stored = [
            name_of(key) for key, row in self.store.fields.items() if row.dtype != object or key[0] == "observation"
        ]
        fields = [*(options["fields"] or [*stored, "next_observation"]), "reward", "terminated", "truncated", "id"]
        if self._is_summed:
            require_worked_out(self.store, "n_steps")
            fields.append("n_steps")
            options["transforms"] = (_FromLastStep(), *options["transforms"])
        options["fields"] = list(dict.fromkeys(fields))
        if self._sampler is None:
            return Sampler(self.store, self.batch_size, **options)
        assigned = {
            name: getattr(self._sampler, name) for name in ("select", "expert_ratio", "replay_ratio", "prefetch")
        }
        sampler = Sampler(self.store, self.batch_size, **options | assigned)
        sampler.load_state_dict(self._sampler.state_dict())
        return sampler

    def __len__(self) -> int:
        return len(self.store)

    def __iter__(self) -> Iterator[Any]:
        return map(self._as_sample, self.sampler)

    def add(self, data: Any) -> int:
        """Append one step, and return its id."""
        return int(self.extend(data.unsqueeze(0))[0])

    def extend(self, data: Any) -> Any:
        """Append steps of the shape `[time]` or `[envs, time]`, and return their ids in that shape.

        Give a vector env's steps unflattened. Flattened, each env's episode is cut wherever its rows stop.
        """
        if not isinstance(self.store, Store):
            raise InvalidType("a view cannot be added to. Give the buffer the store itself.")
        if data.ndim not in (1, 2):
            raise InvalidInput(f"the steps have the shape {list(data.shape)}. Give [time] or [envs, time].")
        steps = _as_steps(data.exclude(self.priority_key, *_OF_A_SAMPLE))
        ids = np.empty(tuple(data.shape), np.int64)
        for time in range(data.shape[-1]):
            at = time if data.ndim == 1 else np.s_[:, time]
            step = {
                name: nest({key: rows[at] for key, rows in value.items()}) if isinstance(value, dict) else value[at]
                for name, value in steps.items()
            }
            ids[at] = self.store.add(**step) if data.ndim == 1 else self.store.add_batch(**step)
        if self._is_prioritized and ids.size and (errors := data.get(self.priority_key, None)) is not None:
            self.update_priority(ids.ravel(), errors.reshape(ids.size, -1))
        return torch.from_numpy(ids)

    def sample(self, batch_size: int | None = None) -> Any:
        return self._as_sample(self.sampler.sample(batch_size))

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set priorities from errors. An item with several errors, such as a slice, gets the largest."""
        index = torch.atleast_1d(torch.as_tensor(index)).cpu()
        errors = torch.atleast_1d(torch.as_tensor(priority)).detach().cpu().double().abs()
        errors = errors.reshape(len(errors), -1).amax(1).expand(len(index))
        self.sampler.update_priorities(index.reshape(len(index), -1)[:, 0].numpy(), errors.numpy())

    def update_tensordict_priority(self, data: Any) -> None:
        """Take the errors that a loss has left in a sample. As in TorchRL, it does nothing without priorities."""
        if self._is_prioritized:
            self.update_priority(data["index"], data[self.priority_key])

    def state_dict(self) -> dict[str, Any]:
        """Make the steps durable, and return the random state and the priorities. The steps stay in the store."""
        if isinstance(self.store, Store) and self.store.writable:
            self.store.flush()
        return {"sampler": self.sampler.state_dict() if len(self.store) else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state_dict`. Steps that were added since then are kept."""
        if state["sampler"] is not None:
            self.sampler.load_state_dict(state["sampler"])

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict` into this folder."""
        Path(path).mkdir(parents=True, exist_ok=True)
        unfinished = Path(path, "diskreplay.json.part")
        with unfinished.open("w") as file:
            json.dump(self.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(Path(path, "diskreplay.json"))

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Go on from the folder that `dumps` wrote."""
        self.load_state_dict(json.loads(Path(path, "diskreplay.json").read_text()))

    def _as_sample(self, batch: dict[str, Any]) -> Any:
        terminated, truncated, reward = batch.pop("terminated"), batch.pop("truncated"), batch.pop("reward")
        size = terminated.shape
        added: dict[str, Any] = {"next": {"reward": reward[..., None] if reward.shape == size else reward}}
        added["next"]["terminated"] = terminated[..., None]
        added["next"]["truncated"] = truncated[..., None]
        added["next"]["done"] = (terminated | truncated)[..., None]
        if self._is_summed:
            added["steps_to_next_obs"] = batch.pop("n_steps")[:, None]
        for ours, theirs in ("id", "index"), ("weight", "priority_weight"):
            if ours in batch:
                rows = batch.pop(ours)
                added[theirs] = rows if rows.shape == size else np.repeat(rows[:, None], size[1], 1)
        for name, parent in ("observation", added), ("next_observation", added["next"]):
            if name in batch:
                observation = batch.pop(name)
                _merge(parent, observation if isinstance(observation, dict) else {"observation": observation})
        _merge(added, batch)
        return _as_tensordict(added, torch.Size(size), self.device)


class _FromLastStep(Transform):
    """The extras under "next" come from the last step that is summed, as the next observation does."""

    title = "n_step"
    reads_stored_values = True

    def gather(self, plan: Plan, rng: np.random.Generator) -> Found:
        addresses = plan.found[ADDRESS, np.arange(len(plan.counts)), plan.shape.own_column + plan.counts - 1]
        keys = [key for key in plan.reader.wanted if key[0] == "next"]
        return {key: plan.reader.fetch(key, addresses) for key in keys}

    def apply(self, batch: Batch, found: Found, rng: np.random.Generator) -> Batch:
        return replaced(batch, found)


def _as_steps(data: Any) -> dict[str, Any]:
    """The arguments of `Store.add`, with all rows. A nested one is a dict of its arrays by their paths."""
    items = data.items(include_nested=True, leaves_only=True, is_leaf=tensordict.is_leaf_nontensor)
    leaves: dict[Key, np.ndarray] = {key if isinstance(key, tuple) else (key,): _as_array(own) for key, own in items}
    if not any(key[0] == "action" for key in leaves) or ("next", "done") not in leaves:
        raise InvalidInput('the steps need "action" and ("next", "done"), as a rollout has them. Rename yours.')
    outcomes = {name: leaves.pop(("next", name)) for name in _OUTCOMES if ("next", name) in leaves}
    steps: dict[str, Any] = {
        name: rows[..., 0] if rows.shape == (*data.shape, 1) else rows for name, rows in outcomes.items()
    }
    if "terminated" not in steps and "truncated" not in steps:
        steps["terminated"] = steps.pop("done")  # TorchRL's losses read a lone "done" this way
    elif "terminated" in steps and "truncated" in steps:
        steps["truncated"] = np.where(steps["terminated"], steps["truncated"], steps.pop("done") | steps["truncated"])
    if ("reward",) in leaves and "reward" not in steps:
        raise InvalidInput('the reward of a step belongs under ("next", "reward"), as in a rollout. Move it there.')
    for name in _OUTCOMES:
        leaves.pop((name,), None)

    observed = [key for key in leaves if ("next", *key) in leaves and key[0] != "action"]
    if not observed:
        raise InvalidInput('no key is both at the root and under "next", so the steps have no observation. Add one.')
    for name, prefix in ("observation", ()), ("next_observation", ("next",)):
        arrays = {key: leaves.pop((*prefix, *key)) for key in observed}
        steps[name] = arrays["observation",] if observed == [("observation",)] else arrays
    for key, rows in leaves.items():
        if key[0] in ("expert", "info", "mask", "observation", "next_observation"):
            raise InvalidInput(f"a store has its own use for the name {key[0]}. Rename that key, or exclude it.")
        if len(key) == 1:
            steps[str(key[0])] = rows
        else:
            steps.setdefault(str(key[0]), {})[key[1:]] = rows
    return steps


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.array(value.tolist(), object)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _merge(parent: dict[str, Any], children: Mapping[str, Any]) -> None:
    for name, child in children.items():
        if name not in parent:
            parent[name] = child
        elif isinstance(child, dict) and isinstance(parent[name], dict):
            _merge(parent[name], child)
        else:
            raise InvalidInput(
                f"two things would be called {name} in a sample, where the observation's parts stand beside all else. "
                "Rename the stored one with store.rename, or leave it out of `fields`."
            )


def _as_tensordict(value: Any, size: Any, device: Any) -> Any:
    if isinstance(value, np.ndarray):
        is_text = value.dtype.kind in "OU"
        return tensordict.NonTensorStack.from_list(value.tolist()) if is_text else torch.from_numpy(value)
    children = value.items() if isinstance(value, dict) else enumerate(value)
    tensors = {str(name): _as_tensordict(child, size, device) for name, child in children}
    return tensordict.TensorDict(tensors, size, device=device)
