"""The one read path: from a plan's addresses to the arrays of a batch."""

import numpy as np

from diskreplay.sampling.anchors import Anchors
from diskreplay.sampling.contents import Contents
from diskreplay.sampling.shapes import Plan, Shape
from diskreplay.store import records as r
from diskreplay.store.episodes import info_column
from diskreplay.tree import Key

Reads = dict[Key | str, list[tuple[Key, np.ndarray]]]
"""For each array to read: the keys of the batch that come from it, with their addresses."""


def reads_of(plan: Plan, contents: Contents) -> Reads:
    reads: Reads = {}
    for key in contents.stored:
        if key[0] == "observation":
            wanted = (key, plan.observations), (("next_observation", *key[1:]), plan.following)
            reads[key] = [(own, _lead(rows, contents.keys[own])) for own, rows in wanted if own in contents.keys]
        elif key[0] not in plan.computed:
            reads[key] = [(key, _lead(plan.rows, contents.keys[key]))]
    return reads


def announce(anchors: Anchors, plan: Plan, reads: Reads) -> None:
    """Ask the disk for the whole batch, every field of it, before touching any."""
    rows = anchors.rows
    rows.announce((key, _joined(parts)) for key, parts in reads.items() if key in rows.manifest.fields)


def read(anchors: Anchors, shape: Shape, plan: Plan, contents: Contents) -> dict[Key, np.ndarray]:
    rows, reads, batch = anchors.rows, reads_of(plan, contents), {}
    if rows.cold:
        announce(anchors, plan, reads)
    for key, parts in reads.items():
        field, addresses = contents.stored[key], _joined(parts)  # type: ignore[index]
        if key in rows.manifest.fields:
            values = rows.take(key, addresses).astype(field.dtype, copy=False)
        else:
            values = np.zeros((*addresses.shape, *field.shape), field.dtype)
        if len(parts) == 1:
            batch[parts[0][0]] = values
        else:  # in one read, a frame that both observations hold is fetched once
            (first, now), (second, then) = parts
            batch[first] = values[: now.size].reshape(*now.shape, *field.shape)
            batch[second] = values[now.size :].reshape(*then.shape, *field.shape)
        if key[0] == "observation":
            for own, _ in parts:
                batch[own] = shape.arrange(batch[own])
    for name, values in _about(anchors, plan, contents).items():
        if (key := (name,)) in contents.keys:
            batch[key] = values if contents.keys[key] is None else values[:, contents.keys[key]].copy()
    return batch


def _about(anchors: Anchors, plan: Plan, contents: Contents) -> dict[str, np.ndarray]:
    """Everything that comes from the index, and not from a field."""
    steps, names, size = anchors.steps, contents.names, plan.steps.shape
    about = {"id": steps.id, "step": plan.steps, **plan.computed}
    if "terminated" in names or "truncated" in names:
        words = anchors.rows.take(r.WORDS, plan.rows) if plan.words is None else plan.words
        about["terminated"], about["truncated"] = (words & 1).astype(bool), (words & 2).astype(bool)
    own = {"episode": steps.episode, "expert": np.empty(len(steps.id), bool)}
    own["expert"][:] = steps.expert
    if contents.info:
        infos, which = anchors.pool.index.infos(anchors.places)
        own.update((name, info_column(infos, name, kind)[which]) for name, kind in contents.info.items())
    if len(size) > 1:
        own = {name: values.repeat(size[1]).reshape(size) for name, values in own.items() if name in names}
    return about | own


def _lead(addresses: np.ndarray | None, rows: slice | None) -> np.ndarray:
    assert addresses is not None
    return addresses if rows is None else addresses[:, rows]


def _joined(parts: list[tuple[Key, np.ndarray]]) -> np.ndarray:
    return parts[0][1] if len(parts) == 1 else np.concatenate([addresses for _, addresses in parts], None)
