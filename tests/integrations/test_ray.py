import copy
import os
import shutil
import signal
import sys
import tempfile
import time

import numpy as np
import pytest
from pages import run_page
from web_server import serving_folder

import diskreplay as dr

# Ray reads these on import. The first has it use 127.0.0.1, and not ask for the route to a public DNS server.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a dataset that is collected later could start or join another cluster

ray = pytest.importorskip("ray")

from ray.cluster_utils import Cluster  # noqa: E402

from diskreplay.integrations.ray import (  # noqa: E402
    StoreWriter,
    datasource,
    read_dataset,
    write_dataset,
)

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """Two nodes on loopback that call no other address. This process and the stores are on the first."""
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before this file set its environment"
    folder = tempfile.mkdtemp(prefix="ray")  # short, since it holds sockets
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(32).hex())  # or Ray leaves one in the home folder
        # Even with no dashboard and no statistics, this server asks the clouds' metadata services where it runs.
        patch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
        nodes = Cluster()
        try:
            for name in ("near", "far"):
                resources = {name: 100, "TPU": 0}  # a TPU that Ray finds by itself is looked up in the metadata too
                nodes.add_node(node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=2, resources=resources)
            ray.init(address=nodes.address, log_to_driver=False)
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars, context.read_op_min_num_blocks = False, 3
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()
            shutil.rmtree(folder, ignore_errors=True)


def node():
    return ray.get_runtime_context().get_node_id()


@ray.remote(num_cpus=0)
class Worker:
    def run(self, function, *arguments):
        return function(self, *arguments)


def worker(where="far"):
    return Worker.options(resources={where: 1}).remote()


def contents(view):
    """Everything that a store says of each episode."""
    table = dict(view.episodes)
    return [
        (view.episode(n), view.episode_info(n), *(table[name][n] for name in ("end", "expert", "final")))
        for n in range(view.num_episodes)
    ]


def assert_same(view, expected):
    assert view.fields == expected.fields
    np.testing.assert_equal(contents(view), contents(expected))


def observe(numbers):
    numbers = np.asarray(numbers)
    image = np.broadcast_to(numbers[..., None, None, None] % 256, (*numbers.shape, 32, 32, 3)).astype(np.uint8)
    return {"arm/joints": np.float32(numbers[..., None] + [0, 0.5]), "camera": (image, numbers % 2 == 0)}


def play(target, name, episodes):
    """Add episodes of every kind by `add` and `add_episode`. No two observations are alike."""
    for episode in range(episodes):
        first, length, info = 1000 * name + 20 * episode, 1 + (5 * episode) % 9, {"actor": name, "number": episode}
        flags = {"terminated": episode % 3 == 0, "truncated": episode % 3 == 1}
        settings = {"expert": episode % 4 == 3, "info": info | ({"task": "lift"} if episode % 2 else {})}
        numbers = first + np.arange(length + 1)
        if episode % 5 == 4:
            target.cut()
            target.add_episode(observe(numbers[:-1]), numbers[1:], numbers[1:] / 4, **flags, **settings)
            continue
        for number in numbers[:-1].tolist():
            extras = {"bonus": np.float16([number % 7])} if number % 2 else {}
            last = flags if number == numbers[-2] else {}
            target.add(observe(number), number + 1, number / 4, observe(number + 1), **last, **settings, **extras)
    target.cut()


def by_number(view):
    return view.select(np.lexsort((view.episodes["number"], view.episodes["actor"])))


def test_actors_on_both_nodes_fill_one_store_without_touching_it(tmp_path, kind):
    path = tmp_path / f"store{kind.suffix}"

    def collect(self, writer, name):
        opened = []
        sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
        with writer:
            play(writer, name, 12)
        return node(), [file for file in opened if file.startswith(str(path))]

    with StoreWriter(path, **kind.options) as writer:
        workers = [worker("far"), worker("near")]
        (far, opened), (near, _) = ray.get([own.run.remote(collect, writer, n) for n, own in enumerate(workers)])
        assert far != near == node() == ray.get(writer._actor.__ray_call__.remote(lambda self: node()))
        assert not opened
        assert dr.open(path).num_episodes == 24
    with dr.open(tmp_path / "expected", "a") as expected:
        play(expected, 0, 12)
        play(expected, 1, 12)
    assert dr.open(path).compress == (kind.name == "compressed")
    assert_same(by_number(dr.open(path)), by_number(expected))


def test_add_batch_gives_the_episodes_that_a_store_would(tmp_path):
    with StoreWriter(tmp_path / "sent") as writer, dr.open(tmp_path / "expected", "a") as expected:
        for target in (writer, expected):
            rng, now, reused = np.random.default_rng(0), np.arange(3) * 10_000, np.zeros((3, 1))
            for step in range(60):
                stops, timeouts, skipped, jumps = rng.random((4, 3)) < 0.12
                if np.array_equal(skipped, stops | timeouts):  # that would look like mask=1 - done
                    stops[:] = timeouts[:] = False
                reused[:, 0] = now
                info = [{"env": 0, "step_seen": step}, None, {"env": 2}]
                target.add_batch(reused, now, now / 2, reused + 1, stops, timeouts, mask=~skipped, info=info)
                now = now + ~skipped + 50 * jumps
                if step % 20 == 9:
                    target.cut([1])
    views = [dr.open(tmp_path / name) for name in ("sent", "expected")]
    assert set(views[0].episodes["end"]) == {"terminated", "truncated", "cut"}
    assert_same(*(view.select(np.argsort([own[0]["action"][0] for own in contents(view)])) for view in views))


def test_a_mask_of_one_minus_done_is_refused_as_a_store_would(tmp_path):
    now, done = np.arange(2), np.array([True, False])
    with StoreWriter(tmp_path / "sent") as writer:
        writer.add_batch(now, now, now, now + 1)
        with pytest.raises(dr.InvalidInput, match="1 - done"):
            writer.add_batch(now + 1, now, now, now + 2, done, mask=1 - done)
        writer.add_batch(now + 1, now, now, now + 2, done)
    assert dr.open(tmp_path / "sent").episodes["length"].tolist() == [2, 2]


def test_a_killed_actor_costs_only_its_unfinished_episode(tmp_path):
    def collect(self, writer):
        for step in range(25):
            writer.add(step, 0, 1.0, step + 1, terminated=step % 10 == 9)
        os.kill(os.getpid(), signal.SIGKILL)

    with StoreWriter(tmp_path / "store") as writer:
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get(worker().run.remote(collect, writer))
        writer.add_episode(np.arange(4), np.arange(3), truncated=True)
    episodes = dr.open(tmp_path / "store").episodes
    assert episodes["length"].tolist() == [10, 10, 3]
    assert episodes["end"].tolist() == ["terminated", "terminated", "truncated"]


def test_collectors_wait_for_a_stalled_writer(tmp_path):
    def collect(self, writer, counter):
        for _ in range(40):  # more in all than a node's object store holds
            with counter.open("a") as file:
                file.write(".")
            writer.add_episode(np.zeros((5, 1 << 20), np.uint8), np.zeros(4), terminated=True)

    counter = tmp_path / "begun"
    counter.touch()
    with StoreWriter(tmp_path / "store", capacity=8) as writer:
        pid, collector = ray.get(writer._actor.__ray_call__.remote(lambda self: os.getpid())), worker()
        os.kill(pid, signal.SIGSTOP)
        try:
            running = collector.run.remote(collect, writer, counter)
            while not counter.read_text():
                assert not ray.wait([running], timeout=0.05)[0]
            time.sleep(0.3)  # A collector that did not wait would be far ahead by now.
            assert counter.read_text() == "."
        finally:
            os.kill(pid, signal.SIGCONT)
        ray.get(running)
    assert (len(counter.read_text()), len(dr.open(tmp_path / "store"))) == (40, 8)


def test_errors_reach_the_collector_and_cost_one_episode(tmp_path):
    with pytest.raises(dr.InvalidInput, match="capacity is 0"):
        StoreWriter(tmp_path / "store", capacity=0)
    with StoreWriter(tmp_path / "store", dtypes={"action": "int8"}) as writer:
        other = copy.copy(writer)
        for name in ("path", "capacity", "compress", "dtypes"):
            with pytest.raises(dr.FixedSetting):
                setattr(writer, name, None)
        with pytest.raises(dr.InvalidInput, match="do not fit the store's int8"):
            other.add_batch([0, 0], [300, 7], [0, 0], [1, 1], terminated=True)
        with pytest.raises(dr.InvalidType, match="next_observation holds None"):
            other.add(0, 0)
        with pytest.raises(dr.InvalidInput, match="rows do not agree"):
            other.add_batch([0, 0], [0], None, [1, 1])
    with pytest.raises(dr.StorageError, match="was closed"):
        other.add(0, 0, 0, 1, terminated=True)
    assert [own[0]["action"].tolist() for own in contents(dr.open(tmp_path / "store"))] == [[7]]


@pytest.fixture
def source(tmp_path):
    with dr.open(tmp_path / "source", "a") as store:
        play(store, 0, 15)
        inner = np.arange(6) % 4 == 1
        store.add_episode(observe(np.arange(7)), np.arange(6), np.ones(6), inner, info={"seed": 2**62 + 1})
        yield store


def test_a_store_comes_back_from_its_dataset(source, make_store, monkeypatch):
    monkeypatch.setattr(datasource, "BLOCK_BYTES", 14_000)  # episodes span blocks
    target = make_store()
    assert write_dataset(read_dataset(source), target) == len(source)
    assert_same(target, source)


def test_rows_may_be_in_any_order(source, tmp_path):
    with dr.open(tmp_path / "target", "a") as target:
        write_dataset(read_dataset(source).random_shuffle(seed=0), target)
        assert_same(target, source)


def test_the_store_is_read_here_and_later_stages_run_anywhere(source):
    blocks = [meta for bundle in read_dataset(source).iter_internal_ref_bundles() for meta in bundle.metadata]
    assert {meta.node_id for meta in blocks} == {node()}
    dataset = read_dataset(source.expert, fields=["action"])
    assert "observation/camera[0]" not in dataset.columns()
    rows = dataset.map(lambda row: row | {"node": node()}, resources={"far": 1}).take_all()
    assert node() not in {row["node"] for row in rows}
    actions = np.concatenate([own[0]["action"] for own in contents(source.expert)])
    assert sorted(row["action"] for row in rows) == sorted(actions)
    assert "->Map" not in read_dataset(source).map_batches(lambda batch: batch).materialize().stats()


def test_rows_are_the_transitions_that_a_sampler_gives(source):
    rows = read_dataset(source).take_batch(1000)
    batch = dr.Sampler(source, 300, seed=0).sample()
    places = {pair: n for n, pair in enumerate(zip(rows["episode"], rows["step"], strict=True))}
    chosen = [places[pair] for pair in zip(batch["episode"], batch["step"], strict=True)]
    assert len(places) == len(source)
    for name in ("action", "reward", "bonus", "terminated", "truncated", "expert"):
        np.testing.assert_array_equal(rows[name][chosen], batch[name], strict=True)
    for name in ("observation", "next_observation"):
        np.testing.assert_array_equal(rows[f"{name}/camera[0]"][chosen], batch[name]["camera"][0], strict=True)
        np.testing.assert_array_equal(rows[f"{name}/arm%2Fjoints"][chosen], batch[name]["arm/joints"], strict=True)


def test_a_filter_cuts_episodes_and_a_store_can_feed_itself(tmp_path):
    with dr.open(tmp_path / "store", "a") as store:
        store.add_episode(np.zeros(7), np.arange(6), np.ones(6), terminated=True)
        dataset = read_dataset(store).filter(lambda row: row["step"] != 2)
        write_dataset(dataset.map_batches(lambda batch: batch | {"reward": 2 * batch["reward"]}), store, expert=True)
        assert [own[0]["action"].tolist() for own in contents(store.expert)] == [[0, 1], [3, 4, 5]]
        assert store.expert.episodes["end"].tolist() == ["cut", "terminated"]
        assert store.expert.episodes["return"].tolist() == [4, 6]


def test_a_dataset_is_the_steps_there_were_when_it_was_made(tmp_path):
    with dr.open(tmp_path / "store", "a", capacity=10) as store:
        for step in range(6):
            if step == 3:
                dataset = read_dataset(store)
            store.add(step, step, 0, step + 1)
        store.flush()
        assert [row["action"] for row in dataset.take_all()] == [0, 1, 2]
        dataset = read_dataset(store)
        store.add_episode(np.arange(9), np.arange(8))
        store.flush()
        with pytest.raises(dr.StorageError, match="evicted"):
            dataset.take_all()


def test_a_dataset_says_that_an_episode_has_lost_its_head(tmp_path):
    with dr.open(tmp_path / "ring.zarr", "a", capacity=23) as ring, dr.open(tmp_path / "new.zarr", "a") as new:
        for _ in range(3):
            ring.add_episode(np.zeros(11), np.zeros(10), np.ones(10), truncated=True)
        write_dataset(read_dataset(ring), new)
        assert dict(zip(new.episodes["length"], new.episodes["evicted_steps"].tolist(), strict=True)) == {
            3: 7,
            10: None,
        }


def test_a_dataset_never_reads_the_store_that_took_its_place(tmp_path):
    datasets = []
    for action in range(2):
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        with dr.open(tmp_path / "store", "a") as store:
            store.add_episode([0, 1], [action])
            datasets.append(read_dataset(store))
    with pytest.raises(dr.InvalidInput, match="replaced"):
        datasets[0].take_all()


def test_plain_rows_without_episode_numbers_or_next_observations(tmp_path):
    rows = [
        {"observation": [[n, n]], "action": n, "terminated": n == 2, "truncated": n == 4, "info/task": "a"}
        for n in range(7)
    ]
    dataset = ray.data.from_items(rows, override_num_blocks=3)
    with dr.open(tmp_path / "store", "a") as store:
        write_dataset(dataset, store)
        assert [own[0]["observation"][:, 0, 1].tolist() for own in contents(store)] == [[0, 1, 2], [3, 4], [5, 6]]
        assert store.episodes["end"].tolist() == ["terminated", "truncated", "cut"]
        assert store.episodes["task"].tolist() == ["a"] * 3
    assert not dataset.context.execution_options.preserve_order


@pytest.mark.parametrize(
    ("last", "message"),
    [({"step": 4}, "step 4 of episode 0 twice"), ({"action": None}, "has nulls"), ({"terminated": 2}, "0 and 1")],
)
def test_a_bad_row_leaves_the_store_as_it_was(tmp_path, last, message):
    rows = [{"episode": 0, "step": n, "observation": n, "action": n, "terminated": 0} for n in range(6)]
    rows[-1] |= last
    with dr.open(tmp_path / "store", "a") as store:
        with pytest.raises(dr.InvalidInput, match=message):
            write_dataset(ray.data.from_items(rows, override_num_blocks=3), store)
        assert (len(store), store.fields) == (0, {})
        with pytest.raises(dr.NotEnoughData):
            read_dataset(store)


def test_missing_columns_are_named(tmp_path):
    with dr.open(tmp_path / "store", "a") as store, pytest.raises(dr.InvalidInput, match="has the columns obs, action"):
        write_dataset(ray.data.from_items([{"obs": 0, "action": 0}]), store)


def test_the_page(tmp_path, monkeypatch):
    pytest.importorskip("gymnasium")
    monkeypatch.chdir(tmp_path)
    run_page("docs/ray.md")
    collected, scaled = dr.open("cartpole.zarr"), dr.open("scaled.zarr")
    assert len(collected) == len(scaled) == 2000
    np.testing.assert_allclose(scaled.episodes["return"], collected.episodes["return"] / 10)


def test_a_url_is_read_on_a_node_that_does_not_hold_the_store(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        for episode in range(6):
            store.add_episode(np.zeros((4, 2)), np.arange(3) + 3 * episode, truncated=True)
    with serving_folder(tmp_path) as server:
        dataset = read_dataset(f"{server.url}/a.zarr", ray_remote_args={"resources": {"far": 1}})
        assert sorted(row["action"] for row in dataset.take_all()) == list(range(18))
        assert len(server.chunk_requests("action")) > 1
