"""Datasets, offsets, relative actions, next values, and sources with their own names and transforms."""

import functools
import json
import pickle

import numpy as np
import pytest
from web_server import serving_folder

import diskreplay as dr
from diskreplay.storage.read.column import Column

LENGTHS = [5, 1, 8]
CHUNKS = dr.Offsets({"action": range(3), "observation/image": [-1, 0]})


def fill(store, lengths=LENGTHS, **options):
    """A step's number is 100 times its episode's plus its own. All of its values follow from that."""
    for episode, length in enumerate(lengths):
        numbers = 100.0 * episode + np.arange(length + 1)
        images = np.broadcast_to((numbers % 251)[:, None, None, None] + np.arange(3), (length + 1, 40, 40, 3))
        observation = {"state": np.outer(numbers, [1, 2]), "image": images.astype(np.uint8)}
        steps = numbers[:-1]
        notes = [f"step {step:g}" for step in steps]
        actions = np.outer(steps, [1, 3]).astype(np.float32)
        store.add_episode(
            observation, actions, steps, truncated=True, note=notes, info={"task": f"t{episode}"}, **options
        )
    return store


def numbers(offsets=(0,), lengths=LENGTHS):
    """For each item and offset: the number of its step, and whether that lies outside the episode."""
    items = [(episode, length, step) for episode, length in enumerate(lengths) for step in range(length)]
    wanted = np.array([[step + offset for offset in offsets] for _, _, step in items])
    episodes, stops, _ = np.array(items).T[:, :, None]
    return 100 * episodes + wanted.clip(0, stops - 1), (wanted < 0) | (wanted >= stops)


def test_items_are_numbered_by_episode_and_step(make_store):
    data = dr.Dataset(fill(make_store()))
    assert len(data) == 14 and [item["reward"] for item in data] == numbers()[0][:, 0].tolist()
    assert "next_observation" not in data[0] and data[-1]["step"] == 7 and data[6]["note"] == "step 200"
    assert data[[7, 5]]["observation"]["state"].tolist() == [[201, 402], [100, 200]]
    assert data[4:7]["episode"].tolist() == [0, 1, 2] and data[[]]["action"].shape == (0, 2)
    np.testing.assert_equal(data.__getitems__([9, 2]), [data[9], data[2]])
    for index in 14, -15, [0, 14]:
        with pytest.raises(IndexError, match="has 14"):
            data[index]
    with pytest.raises(dr.InvalidType):
        data[1.5]


def test_a_view_gives_its_own_order_and_steps(store):
    fill(store)
    assert dr.Dataset(store.select([2, 0]))[:]["reward"].tolist() == [*range(200, 208), *range(5)]
    assert dr.Dataset(store.where(reward=[1, 2, 204]))[:]["reward"].tolist() == [1, 2, 204]
    assert len(dr.Dataset(store.expert)) == 0


def test_items_keep_their_numbers_while_the_store_changes(tmp_path):
    with dr.open(tmp_path / "ring", "a", capacity=16) as store:
        data = dr.Dataset(fill(store), CHUNKS)
        before = data[6:]
        fill(store, [4])
        store.delete([1])
        store.compact()
        copy = pickle.loads(pickle.dumps(data))
        for own in data, copy:
            assert len(own) == 14
            np.testing.assert_equal(own[6:], before)
            for gone in 0, 5:
                with pytest.raises(dr.UnknownKey, match=f"item {gone} has been evicted, deleted"):
                    own[[7, gone]]


def test_it_pickles_small(store):
    lengths = np.full(50_000, 2)
    data = {("observation",): np.zeros(150_000, np.uint8), ("action",): np.zeros(100_000, np.uint8)}
    store.add_block(dr.Block(data, lengths, np.full(50_000, dr.End.TRUNCATED), np.ones(50_000, bool)))
    assert len(pickle.dumps(dr.Dataset(store))) < 20_000


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.sweep)])
def test_a_data_loader_reads_it_from_a_url(store, start, monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("DISKREPLAY_CACHE", str(tmp_path / "cache"))
    fill(store).close()
    with serving_folder(store.path.parent) as web:
        data = dr.Dataset(
            dr.open(f"{web.url}/{store.path.name}"), CHUNKS, transforms=[dr.GaussianNoise(1, fields=["reward"])]
        )
        batches = list(torch.utils.data.DataLoader(data, 7, num_workers=2, multiprocessing_context=start))
    np.testing.assert_equal(torch.cat([batch["action"][..., 0] for batch in batches]).numpy(), numbers(range(3))[0])
    assert batches[0]["note"][1] == "step 1"
    noise = [(batch["reward"] - batch["action"][:, 0, 0]).numpy() for batch in batches]
    assert np.abs(noise[0] - noise[1]).max() > 0.1


@pytest.mark.parametrize("staged", [True, False])
def test_offsets_repeat_the_edge_and_say_so(make_store, staged):
    store = fill(make_store())
    if not staged:
        store.flush()
    shape = dr.Offsets({"action": [2, 0, 9], "observation/image": [-2, 0], "truncated": [1], "note": [-1]})
    batch = dr.Dataset(store, shape)[:]
    np.testing.assert_equal((batch["action"][..., 0], batch["is_pad"]["action"]), numbers([2, 0, 9]))
    steps, is_pad = numbers([-2, 0])
    np.testing.assert_equal(batch["observation"]["image"][:, :, 0, 0, 0], steps % 251)
    np.testing.assert_equal(batch["is_pad"]["observation"], {"image": is_pad})
    assert batch["note"][:, 0].tolist() == [f"step {step}" for step in numbers([-1])[0][:, 0]]
    assert np.flatnonzero(batch["truncated"]).tolist() == [3, 4, 5, 12, 13]
    assert batch["observation"]["state"].shape == (14, 2) and batch["step"].shape == batch["id"].shape == (14,)

    drawn = dr.Sampler(store, 9, shape=shape, select=dr.Prioritized()).sample()
    del drawn["weight"]
    np.testing.assert_equal(drawn, dr.Dataset(store, shape)[np.searchsorted(batch["id"], drawn["id"])])


def test_offsets_follow_trims_and_combine_with_returns_and_goals(store):
    fill(store).trim(2, 2, 5)
    shape = dr.Offsets({"action": [-1, 1], "return": [0, 1]})
    batch = dr.Dataset(store.select([2]), shape, transforms=[dr.Goals(current=1), dr.Returns(1)])[:]
    assert batch["action"][..., 0].tolist() == [[202, 203], [202, 204], [203, 204]]
    assert batch["return"].tolist() == [[609, 407], [407, 204], [204, 204]]
    np.testing.assert_equal(batch["goal"], batch["observation"])


@pytest.mark.parametrize("steps", [{"action": []}, {"action": 3}, {"action": [0.5]}, {"id": [0]}, {"nothing": [0]}])
def test_bad_offsets_are_refused(store, steps):
    with pytest.raises(dr.DiskReplayError):
        dr.Dataset(fill(store), dr.Offsets(steps))


@pytest.mark.parametrize(
    ("shape", "fields"),
    [
        (CHUNKS, None),
        (CHUNKS, ["action", "observation/image"]),
        (dr.Offsets({"action": range(3), "observation": [-1, 0, 1]}), None),
        (dr.Offsets({"action": range(3), "observation/state": [-2]}), None),
    ],
)
def test_relative_actions_are_counted_from_the_item_s_own_state(store, shape, fields):
    fill(store)
    steps, now = numbers(range(3))[0], numbers()[0]
    both = dr.Dataset(store, shape, fields, transforms=[dr.Relative("action", to="observation/state")])[:]["action"]
    np.testing.assert_equal(both, np.stack([steps - now, 3 * steps - 2 * now], -1))
    assert both.dtype == np.float32
    for dims in [0], [True, False]:
        one = dr.Dataset(store, shape, fields, transforms=[dr.Relative(dims=dims)])[:]["action"]
        np.testing.assert_equal(one, np.stack([steps - now, 3 * steps], -1))


def test_relative_refuses_vectors_that_do_not_match(store):
    store.add_episode({"state": np.zeros((3, 4))}, np.zeros((2, 3)))
    for relative in dr.Relative(), dr.Relative(dims=[3]), dr.Relative(to="observation/nothing"):
        with pytest.raises(dr.DiskReplayError):
            dr.Dataset(store, transforms=[relative])


def test_statistics_are_of_the_transformed_rows_without_padding_and_read_no_images(store, monkeypatch):
    fill(store).flush()
    read = []
    for method in "take", "reading":
        monkeypatch.setattr(Column, method, lambda column, *_: read.append(column.name))
    monkeypatch.setattr(
        Column,
        "mapped",
        property(lambda column, own=Column.mapped: None if column.row.nbytes > 999 else own.fget(column)),
    )
    image = dr.Normalize({"mean": 0, "std": 255}, "observation/image")
    for more in [image], [lambda batch: batch]:
        found = dr.Dataset(store, CHUNKS, transforms=[dr.Relative(), *more]).stats("action", quantiles=(0.01, 0.99))
        (steps, is_pad), now = numbers(range(3)), numbers()[0]
        rows = np.stack([steps - now, 3 * steps - 2 * now], -1)[~is_pad]
        expected = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.min(0), "max": rows.max(0)}
        for name, values in (expected | {"quantiles": np.quantile(rows, (0.01, 0.99), axis=0)}).items():
            np.testing.assert_allclose(found[name], values)
    assert not read


def test_an_image_has_statistics_for_each_channel(store):
    def brighten(batch):
        batch["action"] = batch["action"] + batch["observation"]["image"][:, 1, :1, 0, :1]
        return batch

    data = dr.Dataset(fill(store), CHUNKS, transforms=[brighten])
    steps, is_pad = numbers([-1, 0])
    np.testing.assert_allclose(data.stats("observation/image")["mean"], (steps % 251)[~is_pad].mean() + np.arange(3))
    assert data.stats("observation")["max"]["state"].tolist() == [207, 414]
    assert data.stats("action")["max"].tolist() == [414, 828]


@pytest.mark.parametrize(
    "shape", [dr.Windows(3, pad_after=2), dr.Episodes(), dr.Transitions(frame_stack=2, stack_axis=-1)]
)
def test_statistics_pool_the_rows_of_any_shape(store, shape):
    data = dr.Dataset(fill(store), shape)
    batch = data[:]
    states = batch["observation"]["state"]
    rows = states[batch["mask"]] if "mask" in batch else np.moveaxis(states, -1, 1).reshape(-1, 2)
    np.testing.assert_allclose(data.stats("observation/state")["std"], rows.std(0))


@pytest.mark.parametrize("n_step", [1, 3])
def test_next_values_belong_to_the_next_observation(make_store, n_step):
    store = fill(make_store())
    fields = ["action", "next_action", "next_note", "next_observation/state", "has_next", "n_steps"]
    batch = dr.Dataset(store, dr.Transitions(n_step, frame_stack=2), fields)[:]
    steps, is_past = numbers([n_step])
    assert batch["has_next"].tolist() == (~is_past[:, 0]).tolist()
    np.testing.assert_equal(batch["next_action"][:, :1], steps * ~is_past)
    assert batch["next_note"].tolist() == [
        f"step {step}" * (not past) for (step,), (past,) in zip(steps, is_past, strict=True)
    ]
    np.testing.assert_equal(batch["action"][:, 0] + batch["n_steps"], batch["next_observation"]["state"][:, -1, 0])
    assert not {"next_action", "has_next", "n_steps"} & dr.Sampler(store, 2).sample().keys()


def test_next_values_stop_where_a_sum_does_and_are_normalised(store):
    store.add_episode(np.arange(6), np.arange(5.0), np.ones(5), terminated=[False, True, False, False, True])
    normalize = dr.Normalize({"mean": 0, "std": 0.5}, "action")
    batch = dr.Dataset(store, dr.Transitions(3), ["action", "next_action", "n_steps"], transforms=[normalize])[:]
    assert batch["n_steps"].tolist() == [2, 1, 3, 2, 1] and batch["next_action"].tolist() == [4, 4, 0, 0, 0]
    windows = dr.Dataset(store, dr.Windows(4), ["next_action", "has_next"])[:]
    assert windows["next_action"].tolist() == [[1, 2, 3, 4], [2, 3, 4, 0]] and windows["has_next"].sum() == 7


def test_extras_that_have_these_names_keep_them(store):
    store.add_episode(np.arange(3), [1, 2], next_action=[7, 8], has_next=[5, 5], n_steps=[9, 9], is_pad=[3, 3])
    batch = dr.Dataset(store, fields=["action", "next_action", "has_next", "n_steps", "is_pad"])[0]
    assert list(batch.values()) == [1, 7, 5, 9, 3]


@pytest.fixture
def robots(store, make_store):
    other = make_store("other")
    for own, camera, length, scale in (store, "cam0", 2, 10.0), (other, "wrist", 3, 1000.0):
        observation = {camera: np.full((5, 20, 20, 3), length, np.uint8), "state": np.ones((5, length))}
        own.add_episode(observation, scale * np.outer([1, 3, 1, 3], np.ones(length)), np.ones(4), True)
    return store, other


def test_each_source_has_its_own_names_and_normalisation(robots):
    a, b = robots
    first = dr.Source(
        a,
        0.75,
        rename={"observation/cam0": "observation/wrist"},
        transforms=[dr.Normalize(a.stats("action"), "action"), dr.Normalize(a.stats("observation"))],
    )
    second = dr.Source(b, 0.25, transforms=[dr.Relative(), dr.Normalize({"mean": 1999, "std": 1000}, "action")])
    mix = dr.Mix([first, second], pad=True)
    sampler = dr.Sampler(mix, 8, shape=dr.Offsets({"action": [0, 1]}))
    for batch in sampler.sample(), pickle.loads(pickle.dumps(sampler)).sample():
        assert set(batch["observation"]) == {"wrist", "state"} and batch["source"].tolist() == [0] * 6 + [1] * 2
        np.testing.assert_equal(np.abs(batch["action"]), batch["valid"]["action"])
        assert batch["observation"]["wrist"][:, 19, 19, 0].tolist() == [0] * 6 + [3] * 2
    renamed = dr.Mix([dr.Source(a, rename=first.rename), (b, 1)], pad=True)
    resized = dr.Sampler(renamed, 2, image_size={"observation/wrist": (16, 18)}).sample()["observation"]["wrist"]
    assert resized[:, -1, -1, 0].tolist() == [2, 3] and resized.shape[1:3] == (16, 18)
    with pytest.raises(dr.InvalidInput, match="Normalise each source"):
        mix.stats("action")


@pytest.mark.parametrize(
    "options",
    [
        {"rename": {"observation/cam0": "observation/state"}},
        {"rename": {"observation/cam9": "observation/wrist"}},
        {"rename": {"observation/cam0": "wrist"}},
        {"rename": {"action": "mask"}},
        {"transforms": [dr.Returns(1)]},
        {"transforms": [lambda batch: batch | {"more": batch["action"]}]},
    ],
)
def test_a_source_that_does_not_fit_is_refused(robots, options):
    with pytest.raises(dr.DiskReplayError):
        dr.Sampler(dr.Mix([dr.Source(robots[0], **options), (robots[1], 1)], pad=True), 4).sample()


def shake(batch, rng, size=1.0):
    return batch | {"reward": batch["reward"] + size * rng.random(len(batch["reward"]))}


def test_a_transform_that_names_rng_resumes_exactly(store):
    def make(seed):
        mix = dr.Mix([dr.Source(store, 1, transforms=[shake]), (store, 1)])
        return dr.Sampler(mix, 4, seed=seed, transforms=[functools.partial(shake, size=0.1)])

    fill(store)
    sampler, resumed = make(0), make(1)
    sampler.sample()
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    batch = sampler.sample()
    np.testing.assert_equal(resumed.sample(), batch)
    assert (batch["reward"] % 1 > 0).all()
