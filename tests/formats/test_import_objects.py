"""Python objects, in memory and in the files that hold them: pickles, .pt and JSON."""

import gzip
import json
import os
import pickle
import sys
import types
from collections import deque, namedtuple

import numpy as np
import pytest
from import_support import episodes, imported, notes, outline, refused
from pages import run_page

import diskreplay as dr
from diskreplay.formats.arrays import memory

Transition = namedtuple("Transition", "state action reward next_state done")
RIGHT = [([[0, 0], [0, 1], [0, 2], [0, 3]], "terminated"), ([[1, 0], [1, 1], [1, 2]], "terminated")]


def tuples():
    """Two episodes. An observation is [episode, step], and actions and rewards count the steps."""
    places = [(episode, step, step == length - 1) for episode, length in enumerate((3, 2)) for step in range(length)]
    return [([e, t], number, number / 2, [e, t + 1], last) for number, (e, t, last) in enumerate(places)]


def dicts():
    return [Transition(*step)._asdict() for step in tuples()]


def columns(steps):
    return {name: [step[name] for step in steps] for name in steps[0]}


def paths():
    return [columns(dicts()[:3]), columns(dicts()[3:])]


def with_final_observations():
    return [
        {"observations": [*path["state"], path["next_state"][-1]]}
        | {"actions": path["action"], "rewards": path["reward"], "terminals": path["done"]}
        for path in paths()
    ]


PLAIN = {
    "a dict of lists": lambda: columns(dicts()),
    "episodes": paths,
    "episodes with final observations": with_final_observations,
    "a dict of lists of episodes": lambda: columns(with_final_observations()),
    "numbered episodes": lambda: {"demo_10": paths()[1], "demo_9": paths()[0]},
    "episodes that are lists of steps": lambda: [dicts()[:3], dicts()[3:]],
    "steps under a key": lambda: {"version": 2, "data": dicts()},
    "dicts": dicts,
    "tuples": tuples,
    "tuples in another order": lambda: [(s, a, following, r, done) for s, a, r, following, done in tuples()],
    "tuples with a mask": lambda: [(*step[:4], float(not step[4])) for step in tuples()],
}
ARRANGEMENTS = PLAIN | {
    "a dict of arrays": lambda: {name: np.array(values) for name, values in columns(dicts()).items()},
    "a deque of named tuples": lambda: deque(Transition(*step) for step in tuples()),
    "a list with empty slots": lambda: [*tuples(), None, None],
}


def check(found):
    assert outline(found) == RIGHT
    assert [episode["action"] for episode in found] == [[0, 1, 2], [3, 4]]
    assert [episode["reward"] for episode in found] == [[0, 0.5, 1], [1.5, 2]]


def pickled(path, value, **options):
    path.write_bytes(pickle.dumps(value, **options))
    return path


@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_memory_pickles_and_json_give_the_same_steps(name, tmp_path):
    data = ARRANGEMENTS[name]()
    dr.import_data(data, tmp_path / "memory.zarr")
    check(episodes(tmp_path / "memory.zarr"))
    check(imported(pickled(tmp_path / "a.pkl", data), allow_pickle=True)[0])
    if name in PLAIN:
        (tmp_path / "a.json").write_text(json.dumps(data))
        check(imported(tmp_path / "a.json")[0])


class TestInMemory:
    def test_the_same_data_is_added_once(self, tmp_path):
        reports = [dr.import_data(iter(tuples()), tmp_path / "a.zarr", again=again) for again in (False, False, True)]
        assert [report.steps for report in reports] == [5, 0, 5]

    def test_the_python_calls_do_not_grow_with_the_steps(self, tmp_path):
        def calls(steps):
            data = [(np.full(2, t), 0, 1.0, np.full(2, t + 1), False) for t in range(steps)]
            events = []
            sys.setprofile(lambda frame, event, argument: event == "call" and events.append(event))
            try:
                assert dr.import_data(data, tmp_path / "a.zarr", dry_run=True).steps == steps
            finally:
                sys.setprofile(None)
            return len(events)

        few = calls(100)
        assert calls(20_000) < few + 1000

    @pytest.mark.parametrize(
        ("data", "cause"),
        [
            ([], "nothing to import"),
            (np.zeros((4, 3)), "no names"),
            ([1, 2, 3], "no names"),
            ([*dicts(), 7], "element 5"),
            ([*dicts(), dicts()[0] | {"state": [1, 2, 3]}], "state in row 5 has the shape"),
            ([*dicts(), dicts()[0] | {"reward": None}], "reward in row 5 is missing"),
            ([(0.1, 0.2, 0.3, 0.4, 0), (0.5, 0.6, 0.7, 0.8, 1)], "which position is which"),
        ],
    )
    def test_refusals(self, data, cause, tmp_path):
        with pytest.raises(dr.InvalidInput, match=cause):
            dr.import_data(data, tmp_path / "a.zarr")
        assert not list(tmp_path.iterdir())

    def test_positions_can_be_named(self, tmp_path):
        mapping = {"done": 0, "next_observation": 1, "reward": 2, "action": 3, "observation": 4}
        dr.import_data([step[::-1] for step in tuples()], tmp_path / "a.zarr", mapping=mapping)
        check(episodes(tmp_path / "a.zarr"))


class RunsCode:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


class TestPickles:
    def test_the_flag_is_needed(self, tmp_path):
        refused(pickled(tmp_path / "a.pkl", paths()), "--allow-pickle")

    @pytest.mark.parametrize("protocol", [0, 2, 4, 5])
    def test_every_protocol_plain_or_compressed(self, protocol, tmp_path):
        data = [{name: np.asfortranarray(values) for name, values in path.items()} for path in paths()]
        content = pickle.dumps(data, protocol)
        file = tmp_path / ("a.pkl.gz" if protocol == 4 else "a.pkl")
        file.write_bytes(gzip.compress(content) if protocol == 4 else content)
        check(imported(file, allow_pickle=True)[0])

    def test_a_pickle_for_each_episode(self, tmp_path):
        (tmp_path / "a.pkl").write_bytes(b"".join(map(pickle.dumps, paths())))
        check(imported(tmp_path / "a.pkl", allow_pickle=True)[0])

    @pytest.mark.parametrize("data", [paths, tuples])
    def test_numpy_save_of_objects(self, data, tmp_path):
        np.save(tmp_path / "a.npy", np.array(data(), object))
        refused(tmp_path / "a.npy", "--allow-pickle")
        check(imported(tmp_path / "a.npy", allow_pickle=True)[0])

    def test_its_code_is_not_run(self, tmp_path):
        data = columns(dicts()) | {"hook": RunsCode(tmp_path / "ran")}
        np.save(tmp_path / "a.npy", data)
        for file in (pickled(tmp_path / "a.pkl", data), tmp_path / "a.npy"):
            check(imported(file, allow_pickle=True)[0])
        assert not (tmp_path / "ran").exists()

    @pytest.mark.parametrize("slots", [8, 5])
    @pytest.mark.parametrize("holds", ["arrays", "tuples"])
    def test_a_buffer_whose_class_is_gone(self, slots, holds, tmp_path, monkeypatch):
        """With five slots, the ring has wrapped round."""
        module = types.ModuleType("training_script")
        module.ReplayBuffer = type("ReplayBuffer", (), {"__module__": module.__name__})
        buffer = module.ReplayBuffer()
        steps = tuples() if slots == 8 else tuples()[3:] + tuples()[:3]
        buffer.ptr, buffer.size, buffer.device = (5 if slots == 8 else 2), 5, "cuda"
        if holds == "tuples":
            buffer.memory = steps + [None] * (slots - 5)
        else:
            for name, values in zip(Transition._fields, zip(*steps, strict=True), strict=True):
                setattr(buffer, f"{name}_buf", np.resize(values, (slots, *np.shape(values)[1:])))
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, module.__name__, module)
            file = pickled(tmp_path / "replay_buffer.pkl", buffer)
        check(imported(file, allow_pickle=True)[0])

    def test_one_that_was_cut_short(self, tmp_path):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(paths())[:-20])
        refused(tmp_path / "a.pkl", "truncated", allow_pickle=True)


class TestJson:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_lines(self, encoding, tmp_path):
        (tmp_path / "a.jsonl").write_text("\r\n".join(map(json.dumps, dicts())) + "\n\n", encoding)
        check(imported(tmp_path / "a.jsonl")[0])

    def test_a_last_line_that_was_cut_short(self, tmp_path):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, dicts()))[:-9])
        refused(tmp_path / "a.jsonl", "line 5")

    @pytest.mark.parametrize("flaw", [None, "n/a"])
    @pytest.mark.parametrize("column", ["obs_0", "obs_1", "obs_3", "action_0", "action_3"])
    def test_a_flaw_in_one_column_of_a_vector_does_not_narrow_it(self, column, flaw, tmp_path):
        names = [f"{field}_{number}" for field in ("obs", "action") for number in range(4)]
        rows = [dict.fromkeys(names, step / 2) | {"done": step == 3} for step in range(4)]
        rows[1][column] = flaw
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        refused(tmp_path / "a.jsonl", f"{column} in row 1", f"--map skip={column}")

    def test_a_column_of_a_vector_that_is_all_text(self, tmp_path):
        rows = [{"obs_0": str(step), "obs_1": step, "action": step, "done": step == 3} for step in range(4)]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        refused(tmp_path / "a.jsonl", "obs_0 holds text")

    def test_settings_beside_the_data_are_not_read(self, tmp_path):
        (tmp_path / "run").mkdir()
        pickled(tmp_path / "run/buffer.pkl", tuples())
        (tmp_path / "run/config.json").write_text('{"seed": 1}')
        found, report = imported(tmp_path / "run", allow_pickle=True)
        check(found)
        assert ".json files" in notes(report)


@pytest.mark.parametrize("name", ["a.pkl", "a.json", "a.json.gz"])
def test_a_file_that_cannot_fit_in_memory_is_refused_before_it_is_parsed(name, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 100 << 20)
    if name.endswith(".gz"):
        (tmp_path / name).write_bytes(gzip.compress(bytes(1 << 20)) * 20)
    else:
        with pickled(tmp_path / name, [], protocol=4).open("r+b") as file:
            file.write(b"[{" if name == "a.json" else b"")
            file.truncate(60 << 20)
    refused(tmp_path / name, "loaded whole", "104.9 MB is available", allow_pickle=True)


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("docs/saved-objects.md")
    assert [len(dr.open(name)) for name in ("steps.zarr", "arrays.zarr")] == [8, 8]
