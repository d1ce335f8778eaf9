"""Input that is too large or too deep is refused quickly, in a process that has little memory."""

import gzip
import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from import_support import imported, refused

DEEP_KEY = b"\x80\x02})" + b"\x85" * 1_000_000 + b"K\x01s."
STEPS = {"observations": [[1.0]] * 4, "actions": [0] * 4}

IMPORT_EACH = """
import json, resource, sys, time
import psutil
import diskreplay as dr
dr.import_data({"obs": [0, 1], "act": [0, 1]}, "first.zarr")
limit = psutil.Process().memory_info().data + (600 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
for name in sys.argv[1:]:
    start = time.process_time()
    try:
        said = f"{dr.import_data(name, name + '.zarr', allow_pickle='plain' not in name).steps} steps"
    except dr.InvalidInput as error:
        said = str(error)
    print(json.dumps([name, said, time.process_time() - start]), flush=True)
"""


def doubled(value, times, join):
    for _ in range(times):
        value = join(value)
    return value


def in_npy(content):
    return b"\x93NUMPY\x01\x00\x38\x00" + b"{'descr': '|O', 'fortran_order': False, 'shape': (1,)} \n" + content


def as_json(value):
    return json.dumps(value).encode()


def many_empty_sets():
    """Each byte becomes an object of 200 bytes, which no estimate from the size of the file foresees."""
    return b"\x80\x04(" + b"\x8f" * 4_000_000 + b"l."


LONG_TEXT = ["x" * 100_000] + ["y"] * 19_999
MANY = {"observations": [[1]] * 20_000, "actions": [0] * 20_000}
HAS_TEXT_OF_ANY_LENGTH = hasattr(np.dtypes, "StringDType")
WITH_LONG_TEXT = "20000 steps" if HAS_TEXT_OF_ANY_LENGTH else "padded to one length"
CASES = {
    "deep_key.pkl": (lambda: DEEP_KEY, "more than 1,000"),
    "deep_key.npy": (lambda: in_npy(DEEP_KEY), "more than 1,000"),
    "deep_set.pkl": (lambda: b"\x80\x04()" + b"\x85" * 200_000 + b"\x91.", "more than 1,000"),
    "doubled_key.pkl": (lambda: b"\x80\x02})" + b"2\x86" * 60 + b"K\x01s.", "more than 1,000"),
    "deep_list.pkl": (lambda: b"\x80\x02" + b"]" * 200_000 + b"a" * 199_999 + b".", "more than 1,000 deep"),
    "memo.pkl": (lambda: b"\x80\x02]r\0\0\0\x04.", "holds no steps"),
    "long_bytes.pkl": (lambda: b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little"), "ends early"),
    "long_bytearray.pkl": (lambda: b"\x80\x05\x96" + (1 << 32).to_bytes(8, "little"), "ends early"),
    "long_frame.pkl": (lambda: b"\x80\x04\x95" + (1 << 40).to_bytes(8, "little"), "ends early"),
    "doubled_lists.pkl": (lambda: pickle.dumps({"obs": doubled(0, 9, lambda x: [x] * 20)}), "10,000 to 1"),
    "doubled_dicts.pkl": (lambda: pickle.dumps(doubled(STEPS, 40, lambda x: {"a": x, "b": x})), "10,000 to 1"),
    "packed.pkl.gz": (lambda: gzip.compress(b"\x80\x02" + bytes(1 << 22)) * 1000, "loaded whole"),
    "packed.json.gz": (lambda: gzip.compress(b" " * (1 << 22)) * 1000, "loaded whole"),
    "deep.json": (lambda: b"[" * 1_000_000, "deep"),
    "deep/meta/info.json": (lambda: b'{"codebase_version": ' + b"[" * 1_000_000, "deep. Flatten"),
    "long_text.json": (lambda: as_json(MANY | {"note": LONG_TEXT}), WITH_LONG_TEXT),
    "long_text_in_rows.json": (lambda: as_json(MANY | {"note": [[text] for text in LONG_TEXT]}), WITH_LONG_TEXT),
    "long_text_among_numbers.json": (lambda: as_json(MANY | {"note": [0] * 19_999 + LONG_TEXT[:1]}), "20000 steps"),
    "long_text.csv": (lambda: "\n1,0,".join(["obs,act,note", *LONG_TEXT]).encode(), WITH_LONG_TEXT),
    "runs_out.pkl": (many_empty_sets, "memory ran out"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.slow
def test_each_is_settled_quickly_in_little_memory(tmp_path):
    expected = {}
    for name, (content, words) in CASES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content())
        expected[name.partition("/")[0]] = words
    for name in ("deep_key.pt", "plain_deep_key.pt"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("archive/data.pkl", DEEP_KEY)
            archive.writestr("archive/version", "3")
        expected[name] = "more than 1,000"

    command = [sys.executable, "-c", IMPORT_EACH, *expected]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [name for name, _, _ in results] == list(expected)
    for name, said, seconds in results:
        assert expected[name] in said, name
        assert seconds < 2 or name == "runs_out.pkl", name
        assert "damaged" not in said or "ends early" in said, name


def test_objects_that_refer_to_each_other_are_within_the_limits(tmp_path):
    settings = {"name": "run"}
    settings["self"] = [settings]
    data = {"data": [STEPS, STEPS], "settings": RecordsItself(settings)}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(data))
    assert len(imported(tmp_path / "a.pkl", allow_pickle=True)[0]) == 2


class RecordsItself:
    def __init__(self, settings):
        self.settings = settings


@pytest.mark.parametrize("name", ["meta/episodes.jsonl", "meta/tasks.jsonl", "data/0.parquet"])
def test_a_clone_without_git_lfs_is_named_as_the_cause(tmp_path, name):
    pytest.importorskip("pyarrow")
    info = {"codebase_version": "v2.1", "fps": 30, "data_path": "data/{episode_index}.parquet", "features": {}}
    files = {"meta/info.json": json.dumps(info), "meta/episodes.jsonl": '{"episode_index": 0, "length": 5}'}
    for path, text in (files | {name: "version https://git-lfs.github.com/spec/v1\nsize 12\n"}).items():
        (tmp_path / "clone" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / path).write_text(text)
    refused(tmp_path / "clone", name.partition("/")[2], "git lfs pull")


class TestSoundFilesAreNotCalledDamaged:
    def pickled(self, tmp_path, extra):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(STEPS | {"extra": extra}))
        return imported(tmp_path / "a.pkl", allow_pickle=True)[0][0]

    @pytest.mark.skipif(not HAS_TEXT_OF_ANY_LENGTH, reason="needs NumPy 2")
    def test_text_of_any_length(self, tmp_path):
        assert self.pickled(tmp_path, np.array(["go"] * 4, np.dtypes.StringDType()))["info"]["extra"] == "go"

    def test_a_record_array(self, tmp_path):
        assert self.pickled(tmp_path, np.rec.array([(1, 2.5)] * 4, names="a,b"))["extra"] == {
            "a": [1] * 4,
            "b": [2.5] * 4,
        }

    def test_unsigned_tensors(self, tmp_path):
        torch = pytest.importorskip("torch")
        depth = torch.from_numpy(np.array([9, 1, 300, 60_000, 2], np.uint16))[1:]
        assert self.pickled(tmp_path, depth)["extra"] == [1, 300, 60_000, 2]

    def test_a_tensordict(self, tmp_path):
        tensordict = pytest.importorskip("tensordict")
        torch = pytest.importorskip("torch")
        steps = tensordict.TensorDict({"observation": {"joint pos": torch.arange(3)}, "action": torch.ones(3)}, [3])
        torch.save(steps, tmp_path / "steps.pt")
        steps.dumps(str(tmp_path / "steps"))
        for name in ("steps.pt", "steps"):
            (found,), _ = imported(tmp_path / name, allow_pickle=True)
            assert found["observation"] == {"joint pos": [0, 1, 2]}
