"""Every sampling option with every other, against the list model."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from conftest import KINDS
from sampling_model import Model, assert_rows_match, items_of, name

import diskreplay as dr

SELECTORS = [dr.Uniform(), dr.Uniform(replace=False), dr.Epochs(), dr.Prioritized(), dr.Prioritized(replace=False)]
WITH_NEXT = ["observation", "next_observation", "action", "reward", "terminated", "truncated", "expert", "step", "id"]
SHAPES = {
    "plain": (dr.Transitions(), None),
    "no next": (dr.Transitions(), ["observation", "action", "expert", "id"]),
    "n-step stack": (dr.Transitions(n_step=3, gamma=0.5, frame_stack=3), None),
    "channels last": (dr.Transitions(frame_stack=2, stack_axis=-1), None),
    "windows": (dr.Windows(3, lengths={"observation": 2}), None),
    "padded": (dr.Windows(4, pad_before=1, pad_after=1), WITH_NEXT),
    "all padding": (dr.Windows(3, pad_before=2, pad_after=2), WITH_NEXT),
    "strided": (dr.Windows(3, pad_before=1, pad_after=2, stride=2, rows={"observation": [0, 2]}), None),
    "across": (dr.Windows(5, across=True), None),
    "across, padded": (dr.Windows(6, 2, 1, stride=2, lengths={"reward": 3}, across=True), WITH_NEXT),
}
BATCH = 16
STORES = {
    "zarr": (".zarr", {}),
    "ring": (".zarr", {"capacity": 60}),
    "compressed": (".zarr", {"compress": True}),
    "compressed ring": (".zarr", {"compress": True, "capacity": 60}),
    "video ring": (".zarr", {"codecs": {"observation/pixels": "h264:10"}, "capacity": 60}),
    "hdf5": (".h5", {}),
}


def cases():
    """`make test` runs each shape on one ring that has everything, and a few on video. The sweep runs the rest."""
    for kind, lost, edited, shape in itertools.product(STORES, [False, True], [False, True], SHAPES):
        is_quick = lost and edited and (kind == "ring" or (kind == "video ring" and shape == "across"))
        is_quick |= kind == "zarr" and shape == "plain" and not lost and not edited
        if not edited or (lost and "ring" in kind):
            name = "-".join([kind, shape, *["lost finals"] * lost, *["edited"] * edited])
            if is_quick or "video" not in kind or edited:
                yield pytest.param(
                    kind, lost, edited, *SHAPES[shape], id=name, marks=[] if is_quick else pytest.mark.sweep
                )


def sources_of(model, other):
    """Yield sources, each with the model's episodes for each of its members."""
    store, episodes = model.store, model.visible()
    chosen = [n for n, episode in enumerate(episodes) if episode.expert or n % 3]
    view, in_view = store.select(chosen), [episodes[n] for n in chosen]
    yield store, [episodes]
    yield view, [in_view]
    yield dr.Mix([(store, 0.5), (view, 0.25), (other.store, 0.25)]), [episodes, in_view, other.visible()]


def source_by_steps(model, shape, items):
    """A source of the steps with most of the rewards, with its items. Their anchors are never padding."""
    ids = {step["id"] for episode in model.episodes for step in episode.steps if step["reward"] >= -4}
    is_anchored = lambda item: ("mask",) not in item or item["mask",][shape.pad_before]  # noqa: E731
    return model.store.where(reward=list(range(-4, 8))), [[i for i in items if i["id",] in ids and is_anchored(i)]]


@pytest.mark.filterwarnings("ignore:.*never drawn")
@pytest.mark.parametrize(("kind", "lost", "edited", "shape", "fields"), list(cases()))
def test_every_option_works_with_every_other(tmp_path, kind, lost, edited, shape, fields):
    suffix, settings = STORES[kind]
    with (
        dr.open(tmp_path / f"store{suffix}", "a", **settings) as store,
        dr.open(tmp_path / f"other{suffix}", "a", **settings | {"capacity": None}) as second,
    ):
        model = Model(store).fill(lost)
        check_every_option(
            model.edit() if edited else model, Model(second, seed=1).fill(lost), shape, fields, "video" in kind
        )


def check_every_option(model, other, shape, fields, lossy):
    wants_next = "next_observation" in fields if fields else isinstance(shape, dr.Transitions)
    sources = [
        (source, [items_of(own, shape, wants_next) for own in members]) for source, members in sources_of(model, other)
    ]
    sources.append(source_by_steps(model, shape, sources[0][1][0]))
    for (source, offered), select, ratio in itertools.product(sources, SELECTORS, [None, 0.25]):
        items, mixed = list(itertools.chain(*offered)), len(offered) > 1
        offered = [set(map(name, own)) for own in offered]
        options = {"expert_ratio": ratio, "select": select, "shape": shape, "fields": fields}
        sampler = dr.Sampler(source, BATCH, seed=0, prefetch=int(ratio is None), **options)
        assert sampler.available == len(items)
        experts = {item["id",] for item in items if np.any(item["expert",])}
        others = {item["id",] for item in items} - experts
        if (
            not getattr(select, "replace", True)
            and getattr(shape, "stride", 1) > 1
            and min(len(experts), len(others) // 3) < 6
        ):
            continue  # a stride leaves too few for a batch without repeats

        epochs = isinstance(select, dr.Epochs)
        batches = list(sampler) if epochs else list(itertools.islice(sampler, 3))
        seen = [assert_rows_match(batch, items, ["id"] * mixed, lossy) for batch in batches]
        for batch, names in list(zip(batches, seen, strict=True))[: -1 if epochs else None]:
            assert len(names) == BATCH
            assert ratio is None or batch["expert"].reshape(BATCH, -1)[:, 0].sum() == 4
            if mixed:
                origins = batch["source"].reshape(BATCH, -1)[:, 0]
                assert np.bincount(origins).tolist() == [8, 4, 4]
                assert all(own in offered[origin] for own, origin in zip(names, origins, strict=True))
            elif not getattr(select, "replace", True):
                assert len(set(names)) == BATCH
        if epochs:
            counts = Counter(itertools.chain(*seen))
            assert counts.keys() == set(map(name, items))
            assert mixed or ratio or set(counts.values()) == {1}

        ids = batches[0]["id"]
        again = sampler.get(ids)
        assert_rows_match(again, items, ["id"] * mixed, lossy)
        assert np.array_equal(again["id"], ids)
        if isinstance(select, dr.Prioritized):
            sampler.update_priorities(ids, np.arange(BATCH))
        sampler.sample()
        if lossy and mixed:
            other.store.flush()  # its frames change as they are committed, which must not happen between the twins
        twin = dr.Sampler(source, BATCH, prefetch=int(ratio is None), **options)
        twin.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        for _ in range(2):
            np.testing.assert_equal(twin.sample(), sampler.sample(), str(options))


@pytest.mark.filterwarnings("ignore:.*never drawn")
@pytest.mark.parametrize(
    ("kind", "capacity"),
    [pytest.param(KINDS[0], 40, id="zarr-40")]
    + [
        pytest.param(kind, capacity, id=f"{kind.name}-{capacity}", marks=pytest.mark.sweep)
        for kind, capacity in itertools.product(KINDS, [None, 7, 40])
        if (kind, capacity) != (KINDS[0], 40) and not (kind.name == "hdf5" and capacity)
    ],
)
@pytest.mark.parametrize(("shape", "fields"), [*SHAPES.values(), (dr.Episodes(1), None)], ids=[*SHAPES, "episodes"])
def test_samplers_follow_every_add_and_eviction(make_store, capacity, shape, fields):
    model = Model(make_store(capacity=capacity), seed=2)
    wants_next = "next_observation" in fields if fields else isinstance(shape, dr.Transitions)
    options = {"seed": 0, "shape": shape, "fields": fields}
    samplers = [dr.Sampler(model.store, 6, select=select, **options) for select in (dr.Uniform(), dr.Prioritized())]
    ahead = dr.Sampler(model.store, 6, prefetch=2, **options)
    chosen = dr.Sampler(model.store.where(reward=list(range(-4, 8))), 6, **options)
    for turn in range(90):
        (model.add_batch if turn % 3 else model.add)()
        if turn % 11 == 5:
            model.store.flush()
        if turn == 50:
            model.add_episode(4, "cut", False, final=False)
        items = items_of(model.visible(), shape, wants_next)
        assert [sampler.available for sampler in samplers] == [len(items)] * 2
        if not isinstance(shape, dr.Episodes):
            (chosen_items,) = source_by_steps(model, shape, items)[1]
            assert chosen.available == len(chosen_items)
            assert not chosen_items or assert_rows_match(chosen.sample(), chosen_items)
        if not items:
            continue
        for sampler in [*samplers, ahead] if shape.rule.lag >= 0 else samplers:
            assert_rows_match(sampler.sample(), items)
        if turn % 10 == 9:  # each item can be drawn, however lately it became one
            ids = {item["id",] for item in items}
            without_repeats = dr.Sampler(model.store, len(items), select=dr.Uniform(replace=False), **options)
            assert sorted(assert_rows_match(without_repeats.sample(), items)) == sorted(map(name, items))
            samplers[1].update_priorities(list(ids), np.ones(len(ids)))
            assert {id for _ in range(8) for id in samplers[1].sample(4 * len(ids))["id"]} == ids


def test_a_reader_follows_a_ring_through_many_turns(make_store):
    model = Model(make_store(capacity=30), seed=3)
    model.add()
    model.store.flush()
    shape = dr.Transitions(n_step=2, gamma=0.5, frame_stack=2)
    with dr.open(model.store.path) as reader:
        samplers = [dr.Sampler(reader, 16, shape=shape, select=select) for select in (dr.Uniform(), dr.Prioritized())]
        for turn in range(40):
            for _ in range(25 if turn % 9 == 8 else 3):  # now and then the ring turns over between two looks
                model.add_batch()
            model.store.flush()
            items = items_of(model.visible(), shape, True)
            for sampler in samplers:
                assert_rows_match(sampler.sample(), items)
                assert sampler.available == len(items) == 30 or turn < 4
