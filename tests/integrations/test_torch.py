import itertools
import json
import os
import pickle
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from conftest import KINDS
from pages import run_page
from web_server import serving_folder

import diskreplay as dr

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from diskreplay.integrations.torch import SamplerDataset, to_tensors  # noqa: E402
from diskreplay.sampling.workers import relay  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning")


def fill(store, steps, first=0, **options):
    """Step i observes i."""
    values = np.arange(first, first + steps + 1)
    store.add_episode(values.astype(np.float64), values[:-1], np.ones(steps), info={"task": "reach"}, **options)
    store.flush()
    return store


@pytest.fixture
def store(tmp_path):
    with dr.open(tmp_path / "store.zarr", "a") as store:
        yield store


def loader_of(dataset, count=2, start="fork", **options):
    context = start if count else None
    return DataLoader(dataset, batch_size=None, num_workers=count, multiprocessing_context=context, **options)


def rows(batches, limit=None):
    return [tuple(batch["action"].tolist()) for batch in itertools.islice(batches, limit)]


def test_tensors_share_the_memory_of_their_arrays():
    batch = {"observation": {"rgb": np.zeros((2, 3), np.uint8), "arm": (np.ones(2),)}, "task": np.array(["a", "b"])}
    tensors = to_tensors(batch, device="cpu")
    assert tensors["observation"]["rgb"].data_ptr() == batch["observation"]["rgb"].ctypes.data
    assert tensors["observation"]["arm"][0].data_ptr() == batch["observation"]["arm"][0].ctypes.data
    assert tensors["task"] is batch["task"]


def test_dtype_applies_to_floats_and_device_to_everything():
    batch = {"x": np.ones(2), "id": np.array([2**60, 1]), "mask": np.ones(2, bool), "ready": torch.ones(2)}
    tensors = to_tensors(batch, torch.bfloat16, "meta")
    assert [value.dtype for value in tensors.values()] == [torch.bfloat16, torch.int64, torch.bool, torch.bfloat16]
    assert {value.device.type for value in tensors.values()} == {"meta"}


def test_flipped_and_read_only_arrays_become_tensors():
    tensors = to_tensors({"flipped": np.arange(3)[::-1], "spread": np.broadcast_to(np.int64(4), 2)})
    assert (tensors["flipped"].tolist(), tensors["spread"].tolist()) == ([2, 1, 0], [4, 4])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_batches_reach_a_cuda_device(store):
    dataset = SamplerDataset(dr.Sampler(fill(store, 20), 8, select=dr.Prioritized()), torch.float32, "cuda")
    batch = next(iter(dataset))
    assert batch["observation"].is_cuda and torch.equal(batch["observation"].long(), batch["action"])
    dataset.update_priorities(batch["id"], batch["observation"])
    batch = next(iter(loader_of(SamplerDataset(dr.Sampler(store, 8)), 1, "spawn", pin_memory=True)))
    assert batch["observation"].is_pinned()
    assert torch.equal(to_tensors(batch, device="cuda")["observation"].cpu(), batch["observation"])


def test_bad_settings_are_refused(store):
    sampler = dr.Sampler(fill(store, 4), 2)
    with pytest.raises(dr.InvalidType, match=r"dr\.Sampler"):
        SamplerDataset(store)
    with pytest.raises(dr.InvalidType, match="applies to floats"):
        SamplerDataset(sampler, dtype=torch.int32)
    with pytest.raises(dr.InvalidInput, match="device is 'gpu'"):
        SamplerDataset(sampler, device="gpu")
    with pytest.raises(dr.InvalidInput, match="pin_memory=True"):
        next(iter(loader_of(SamplerDataset(sampler, device="cuda"))))


def test_without_workers_the_batches_are_the_samplers(store):
    fill(store, 50)
    dataset = SamplerDataset(dr.Sampler(store, 8, seed=1))
    assert rows(loader_of(dataset, 0), 5) == rows(dr.Sampler(store, 8, seed=1), 5)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_no_two_batches_are_equal_and_the_seed_repeats_the_run(make_store, persistent):
    store = fill(make_store(), 1000)

    def run(seed):
        loader, batches = loader_of(SamplerDataset(dr.Sampler(store, 32, seed=seed)), persistent_workers=persistent), []
        for _ in range(3):
            torch.manual_seed(0)
            batches += rows(loader, 6)
        return batches

    first = run(0)
    assert len(set(first)) == 18
    assert run(0) == first
    assert not set(run(1)) & set(first)


@pytest.mark.parametrize(
    ("start", "persistent"),
    [("fork", False), ("fork", True)]
    + [pytest.param(s, True, marks=pytest.mark.sweep) for s in ("spawn", "forkserver")],
)
def test_workers_split_the_very_epochs_of_the_sampler(store, start, persistent):
    fill(store, 45)
    fields = ["observation", "action", "task"]
    alone, shared = (dr.Sampler(store, 4, seed=3, select=dr.Epochs(), fields=fields, prefetch=1) for _ in range(2))
    alone.sample(), shared.sample()
    loader = loader_of(SamplerDataset(shared, torch.float16), 2, start, persistent_workers=persistent)
    for limit in (None, 1, None):
        assert rows(loader, limit) == rows(alone, limit)
    batch = next(iter(loader))
    assert batch["observation"].dtype == torch.float16 and batch["task"].tolist() == ["reach"] * 4
    assert batch["observation"].tolist() == batch["action"].tolist()


@pytest.mark.parametrize("select", [dr.Uniform(), dr.Epochs(), dr.Prioritized()], ids=lambda s: type(s).__name__)
def test_a_new_dataset_over_the_same_sampler_does_not_repeat_its_batches(store, select):
    sampler = dr.Sampler(fill(store, 1000), 32, seed=0, select=select)
    assert len({batch for _ in range(3) for batch in rows(loader_of(SamplerDataset(sampler)), 4)}) == 12


@pytest.mark.parametrize("start", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.sweep)])
@pytest.mark.sweep
def test_workers_read_every_kind_of_store_that_their_parent_has_read_and_is_writing(tmp_path, start):
    def frames(values):
        return np.broadcast_to(np.asarray(values, np.uint8)[:, None, None], (len(values), 64, 64))

    with ExitStack() as stack:
        stores = [stack.enter_context(dr.open(tmp_path / (k.name + k.suffix), "a", **k.options)) for k in KINDS]
        for first, store in zip((0, 50, 100), stores, strict=True):
            store.add_episode(frames(range(first, first + 41)), np.arange(first, first + 40))
        sampler = dr.Sampler(dr.Mix([(store, 1) for store in stores]), 30, seed=0)
        sampler.sample()
        batches = list(itertools.islice(loader_of(SamplerDataset(sampler), 2, start), 8))
        assert len(pickle.dumps(sampler)) < 4096
    assert len(set(rows(batches))) == 8
    for batch in batches:
        assert batch["source"].bincount().tolist() == [10] * 3 and torch.equal(batch["action"] // 50, batch["source"])
        assert np.array_equal(batch["observation"], frames(batch["action"].tolist()))
        assert np.array_equal(batch["next_observation"], batch["observation"] + 1)


def test_the_loader_hands_on_the_samplers_own_memory(store):
    drawn = []
    sampler = dr.Sampler(fill(store, 9), 4, transforms=[lambda batch: drawn.append(batch["observation"]) or batch])
    assert next(iter(loader_of(SamplerDataset(sampler), 0)))["observation"].data_ptr() == drawn[0].ctypes.data


def test_loaders_of_different_sizes_and_unread_passes_keep_epochs_whole(store):
    dataset = SamplerDataset(dr.Sampler(fill(store, 30), 4, seed=0, select=dr.Epochs()))
    persistent = loader_of(dataset, 2, persistent_workers=True)
    iter(persistent), iter(persistent)
    epochs = [rows(loader) for loader in (persistent, loader_of(dataset, 1), loader_of(dataset, 3), persistent)]
    assert len(set(map(tuple, epochs))) == 4
    for epoch in epochs:
        assert sorted(itertools.chain(*epoch)) == list(range(30))


def test_workers_agree_on_the_epoch_of_a_growing_store(store):
    dataset = SamplerDataset(dr.Sampler(fill(store, 30), 4, seed=0, select=dr.Epochs()))
    grown = torch.multiprocessing.get_context("fork").Event()
    batches = iter(loader_of(dataset, worker_init_fn=lambda worker: worker and grown.wait()))
    seen = rows(batches, 1)
    fill(store, 30, first=100)
    grown.set()
    assert sorted(itertools.chain(*seen, *rows(batches))) == list(range(30))


@pytest.mark.sweep
@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 2), (2, 0), (2, 3)])
def test_an_epoch_resumes_at_its_batch_with_any_number_of_workers(store, before, after):
    fill(store, 21)

    def make():
        return SamplerDataset(dr.Sampler(store, 2, seed=5, select=dr.Epochs(), shard=(1, 2), prefetch=2))

    sampler = make().sampler
    expected = [rows(sampler) for _ in range(3)]
    dataset = make()
    loader = loader_of(dataset, before)
    rows(loader)
    between = dataset.state_dict()
    rows(loader, 3)
    dataset, inside = make(), json.loads(json.dumps(dataset.state_dict(taken=3)))
    dataset.load_state_dict(inside)
    loader = loader_of(dataset, after)
    assert rows(loader, 1) == expected[1][3:4]
    dataset.load_state_dict(dataset.state_dict(taken=1))
    assert [rows(loader), rows(loader)] == [expected[1][4:], expected[2]]
    dataset.load_state_dict(between)
    assert rows(loader) == expected[1]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_state_from_inside_an_epoch_needs_the_number_of_batches_taken(store, persistent):
    fill(store, 100)

    def make():
        return SamplerDataset(dr.Sampler(store, 4, seed=0, select=dr.Epochs()))

    def resumed_from(state):
        dataset = make()
        dataset.load_state_dict(state)
        return rows(dataset)

    sampler = make().sampler
    expected = [rows(sampler) for _ in range(3)]
    dataset = make()
    loader = loader_of(dataset, persistent_workers=persistent)
    assert rows(loader, 3) == expected[0][:3]
    with pytest.raises(dr.InvalidInput, match=r"state_dict\(taken="):
        dataset.state_dict()
    assert resumed_from(dataset.state_dict(taken=3)) == expected[0][3:]
    assert rows(loader) == expected[1]
    assert resumed_from(dataset.state_dict()) == expected[2]


def test_workers_that_were_started_before_a_state_was_loaded_refuse_to_go_on(store):
    dataset = SamplerDataset(dr.Sampler(fill(store, 20), 4, seed=0, select=dr.Epochs()))
    start = dataset.state_dict()
    loader = loader_of(dataset, 1, persistent_workers=True)
    first = rows(loader)
    dataset.load_state_dict(start)
    with pytest.raises(dr.InvalidInput, match="Make a new DataLoader"):
        rows(loader)
    assert rows(loader_of(dataset, 1)) == first


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*set_vital.*")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("select", [dr.Epochs(), dr.Uniform()], ids=["epochs", "uniform"])
def test_a_stateful_loader_resumes_with_the_batches_of_an_uninterrupted_run(store, select, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    fill(store, 100)

    def make():
        dataset = SamplerDataset(dr.Sampler(store, 8, seed=0, select=select))
        return stateful.StatefulDataLoader(dataset, batch_size=None, num_workers=workers)

    def ids(batches, count):
        return [batch["id"].tolist() for batch in itertools.islice(batches, count)]

    whole = make()
    batches = iter(whole)
    ids(batches, 5)
    resumed = make()
    resumed.load_state_dict(pickle.loads(pickle.dumps(whole.state_dict())))
    rest = ids(batches, 50)
    assert len(rest) > 3 and ids(resumed, 50) == rest
    if isinstance(select, dr.Epochs):
        assert ids(resumed, 50) == ids(whole, 50)
        assert len(whole) == 5 + len(rest)


def test_resumed_workers_do_not_repeat_earlier_batches(store):
    fill(store, 1000)
    seen, state = [], None
    for _ in range(3):
        dataset = SamplerDataset(dr.Sampler(store, 16, seed=0))
        if state:
            dataset.load_state_dict(state)
        seen += rows(loader_of(dataset), 4)
        state = dataset.state_dict()
    assert len(set(seen)) == 12


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.sweep)])
def test_priorities_and_beta_reach_running_workers(store, start):
    fill(store, 10, expert=True), fill(store, 10, first=100)
    sampler = dr.Sampler(store, 64, seed=0, select=dr.Prioritized(alpha=1, beta=0, eps=0), expert_ratio=0.5)
    dataset = SamplerDataset(sampler)
    ids = {action: id for batch in [sampler.sample(2000)] for action, id in zip(*map(batch.get, ("action", "id")))}  # noqa: B905

    def favour(update, priorities):
        update(torch.tensor(list(ids.values())), torch.tensor([priorities.get(action, 0.0) for action in ids]))

    favour(sampler.update_priorities, {1: 1.0, 101: 1.0})
    batches = iter(loader_of(dataset, 2, start))
    assert set(itertools.chain(*rows(batches, 2))) == {1, 101}
    favour(sampler.update_priorities, {2: 1.0, 102: 1.0})
    sampler.select.beta = 1.0
    favour(lambda ids, errors: dataset.update_priorities(ids, errors.requires_grad_()), {3: 1.0, 4: 3.0, 104: 1.0})
    for batch in list(itertools.islice(batches, 6))[4:]:  # four were asked for ahead
        weights = dict(zip(batch["action"].tolist(), batch["weight"].tolist(), strict=True))
        assert weights.keys() == {3, 4, 104} and weights[4] / weights[3] == pytest.approx(1 / 3)
        assert batch["weight"][:32].sum().item() == pytest.approx(batch["weight"][32:].sum().item(), rel=1e-5)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.sweep)])
def test_assigned_settings_reach_running_workers(store, start):
    fill(store, 10, expert=True), fill(store, 10, first=100), fill(store, 10, first=200)
    mix = dr.Mix([(store.select([0, 1]), 1), (store.select([0, 2]), 0)])
    noise = dr.GaussianNoise(0.0, fields=["observation"])
    sampler = dr.Sampler(mix, 8, expert_ratio=0.5, transforms=[noise])
    batches = iter(loader_of(SamplerDataset(sampler), 2, start))

    def next_but_those_drawn_ahead():
        for batch in list(itertools.islice(batches, 6))[4:]:
            is_noisy = bool((batch["observation"] != batch["action"]).any())
            yield sorted((batch["action"] // 100).tolist()), is_noisy

    assert list(next_but_those_drawn_ahead()) == [([0] * 4 + [1] * 4, False)] * 2
    mix.weights = [1, 1]
    mix.weights[0] = 0
    sampler.batch_size = 4
    sampler.expert_ratio = 0.25
    noise.std = 1.0
    assert list(next_but_those_drawn_ahead()) == [([0, 2, 2, 2], True)] * 2


@pytest.mark.parametrize("persistent", [False, True])
def test_an_epoch_stays_whole_when_a_setting_is_assigned(store, persistent):
    sampler = dr.Sampler(fill(store, 100), 5, select=dr.Epochs())
    loader = loader_of(SamplerDataset(sampler), persistent_workers=persistent)
    batches = iter(loader)
    first = rows(batches, 2)
    sampler.batch_size = 50
    assert sorted(sum(first + rows(batches), ())) == list(range(100))
    if persistent:
        with pytest.raises(dr.InvalidInput, match="batch_size was assigned"):
            rows(loader)
        loader = loader_of(loader.dataset, persistent_workers=True)
    assert list(map(len, rows(loader))) == [50, 50]


@pytest.mark.slow
def test_workers_refuse_to_go_on_without_a_function_that_was_assigned(store):
    goals = {"achieved_goal": np.arange(11.0), "desired_goal": np.zeros(11)}
    store.add_episode(goals, np.arange(10), np.zeros(10))
    store.flush()
    hindsight = dr.Hindsight(np.subtract)
    batches = iter(loader_of(SamplerDataset(dr.Sampler(store, 4, transforms=[hindsight])), 1))
    hindsight.reward = np.add
    with pytest.raises(dr.InvalidInput, match="reward was assigned"):
        rows(batches, 4)


@pytest.mark.slow
def test_priorities_of_steps_that_only_workers_had_seen_are_kept(store):
    fill(store, 2)
    dataset = SamplerDataset(dr.Sampler(dr.open(store.path), 200, seed=0, select=dr.Prioritized(eps=0)))
    fill(store, 2, first=100)
    batch = next(iter(loader_of(dataset)))
    dataset.update_priorities(batch["id"], batch["action"] == 1)
    assert set(itertools.chain(*rows(loader_of(dataset), 2))) == {1}


def test_updates_wrap_round_the_ring_and_an_overrun_is_an_error(store, monkeypatch):
    monkeypatch.setattr(relay, "RING", 7)
    ids = store.add_episode(np.arange(6), np.arange(5))
    dataset = SamplerDataset(dr.Sampler(store, 4, select=dr.Prioritized(eps=0)))
    batches = iter(loader_of(dataset, 1, prefetch_factor=1))
    for favourite in range(5):
        dataset.update_priorities(ids, np.arange(5) == favourite)
        assert rows(batches, 2)[1] == (favourite,) * 4
    dataset.update_priorities(np.tile(ids, 2), np.ones(10))
    with pytest.raises(dr.InvalidInput, match="Make a new DataLoader"):
        rows(batches, 2)
    assert len(set(itertools.chain(*rows(loader_of(dataset), 20)))) == 5


def test_a_pickled_dataset_is_small_and_independent(store):
    ids = store.add_episode(np.zeros((6, 10_000)), np.arange(5))
    dataset = SamplerDataset(dr.Sampler(store, 4, select=dr.Prioritized(eps=0)))
    dataset.update_priorities(ids, np.arange(5) == 1)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 5000
    copy = pickle.loads(pickled)
    batches = iter(loader_of(copy, 1, prefetch_factor=1))
    assert rows(batches, 1) == [(1,) * 4]
    copy.update_priorities(ids, np.arange(5) == 2)
    dataset.update_priorities(ids, np.arange(5) == 3)
    assert rows(batches, 2)[1] == (2,) * 4


RANK = """
import itertools, json, sys
import torch, torch.distributed as dist
import diskreplay as dr
from diskreplay.integrations.torch import SamplerDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
path, folder, phase = sys.argv[1:]


def loader_of(select):
    dataset = SamplerDataset(dr.Sampler(dr.open(path), 2, select=select, shard=(rank, world), prefetch=2))
    return torch.utils.data.DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")


def gathered(batch):
    both = [None] * world
    dist.all_gather_object(both, batch["action"].tolist())  # hangs if the ranks' batch counts differ
    return both


loader, seen = loader_of(dr.Epochs()), {"epochs": []}
if phase == "resumed":
    loader.dataset.load_state_dict(torch.load(f"{folder}/{rank}.pt"))
for epoch in range(phase == "resumed", 4):
    seen["epochs"].append([])
    for taken, batch in enumerate(loader, 1):
        seen["epochs"][-1].append(gathered(batch))
        if (phase, epoch, taken) == ("whole", 1, 1):
            torch.save(loader.dataset.state_dict(taken), f"{folder}/{rank}.pt")
for select in (dr.Uniform(), dr.Prioritized()) if phase == "whole" else ():
    seen[type(select).__name__] = [gathered(batch) for batch in itertools.islice(loader_of(select), 60)]
if rank == 0:
    with open(f"{folder}/seen.json", "w") as file:
        json.dump(seen, file)
dist.destroy_process_group()
"""


def torchrun(folder, store, phase):
    (folder / "rank.py").write_text(RANK)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    subprocess.run(
        [
            *launcher,
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            folder / "rank.py",
            store.path,
            folder,
            phase,
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        check=True,
        timeout=300,
    )
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.sweep
def test_torchrun_ranks_get_disjoint_shares_and_resume_in_new_processes(store, tmp_path):
    seen = torchrun(tmp_path, fill(store, 11), "whole")
    epochs = seen["epochs"]
    for epoch in epochs:
        assert len(epoch) == 3 and sorted(row for both in epoch for batch in both for row in batch) == list(range(11))
    assert len(set(map(str, epochs))) == 4
    for name in ("Uniform", "Prioritized"):
        first, second = ({row for both in seen[name] for row in both[rank]} for rank in range(2))
        assert not first & second and first | second == set(range(11))
    assert torchrun(tmp_path, store, "resumed")["epochs"] == [epochs[1][1:], *epochs[2:]]


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [len(batch["id"]) for batch in run_page("docs/pytorch.md")["rest"]] == [64] * 5 + [40]


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.sweep)])
def test_workers_at_a_url_move_on_when_the_training_process_refreshes(store, tmp_path, start):
    pytest.importorskip("aiohttp")
    fill(store, 10)
    with serving_folder(tmp_path) as server:
        remote = dr.open(f"{server.url}/store.zarr", cache=tmp_path / "cache")
        by_epochs = SamplerDataset(dr.Sampler(remote, 5, select=dr.Epochs()))
        epochs = loader_of(by_epochs, start=start, persistent_workers=True)
        endless = iter(loader_of(SamplerDataset(dr.Sampler(remote.online, 5)), 1, start))
        assert sorted(sum(rows(epochs), ())) == list(range(10))
        assert max(sum(rows(endless, 3), ())) < 10

        store.delete([0])
        fill(store, 20, first=100)
        assert sorted(sum(rows(epochs), ())) == list(range(10))
        remote.refresh()
        assert sorted(sum(rows(epochs), ())) == list(range(100, 120))
        assert min(sum(rows(endless, 6)[3:], ())) >= 100  # the loader had fetched some ahead
