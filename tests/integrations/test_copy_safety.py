"""A copy gives away nothing that its source hides, and overwrites nothing that its source never had."""

import shutil
import time
from contextlib import suppress

import numpy as np
import pytest
from click.testing import CliRunner
from diskreplay_cli.main import cli
from footage import footage
from web_server import serving_folder

import diskreplay as dr
from diskreplay.integrations.remote import copy_zarr

MARKER = b"PRIVATE!"
NUMBER = np.frombuffer(MARKER, np.int64)[0]
TEXT = MARKER.decode()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISKREPLAY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def web(tmp_path):
    pytest.importorskip("aiohttp")
    with serving_folder(tmp_path) as server:
        yield server


def add(store, number, length=4, **options):
    observations = np.full(length + 1, number, np.int64)
    return store.add_episode(observations, np.full(length, number, np.int64), truncated=True, **options)


def append(path, *numbers, **options):
    with dr.open(path, "a") as store:
        for number in numbers:
            add(store, number, **options)


def curate(path, position=0):
    with dr.open(path, "a") as store:
        store.delete([position])
        store.compact()


def numbers_in(path):
    with dr.open(path) as store:
        return [int(store.episode(position)["action"][0]) for position in range(store.num_episodes)]


def has_marker(path):
    return any(MARKER in file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file())


def trim(store, actions, start, stop):
    store.add_episode(np.arange(5), np.array(actions), truncated=True)
    store.trim(1, start, stop)


def derive_text(store, text):
    store.derive("caption", lambda batch: [text] * len(batch["action"]), fields=["action"])


HIDING = {
    "4 steps of deleted episodes": lambda store: (add(store, NUMBER), store.delete([1])),
    "1 trimmed step": lambda store: trim(store, [NUMBER, 1, 1, 1], 1, None),
    "2 trimmed steps": lambda store: trim(store, [1, 1, NUMBER, NUMBER], 0, 2),
    "dropped fields (face)": lambda store: (add(store, 1, face=np.full(4, NUMBER)), store.drop("face")),
    "replaced (price)": lambda store: store.update(add(store, 1, price=np.full(4, NUMBER)), price=np.arange(4)),
    "replaced (cost)": lambda store: (
        add(store, 1, cost=np.full(4, NUMBER)),
        store.derive("cost", lambda batch: batch["action"], fields=["action"]),
    ),
    "replaced (caption)": lambda store: (derive_text(store, TEXT), derive_text(store, "public")),
    "changed (who)": lambda store: (add(store, 1, info={"who": TEXT}), store.set_info([1], who=None)),
    "changed (name)": lambda store: (add(store, 1, info={"name": TEXT}), store.set_info([1], name="anon")),
    "changed (note)": lambda store: (store.set_info([0], note=TEXT), store.set_info([0], note=None)),
    "changed (remark)": lambda store: (store.set_info([0], remark=TEXT), store.set_info([0], remark="fine")),
}
HARMLESS = {
    "a new label": lambda store: store.set_info([0], success=True),
    "a label given twice": lambda store: (store.set_info([0], score=np.nan), store.set_info([0], score=np.nan)),
    "a new field": lambda store: store.derive("double", lambda batch: batch["action"] * 2, fields=["action"]),
    "new text": lambda store: derive_text(store, "public"),
    "a restored episode": lambda store: (store.delete([0]), store.restore([0])),
    "a new name": lambda store: (add(store, 1, cost=np.ones(4)), store.rename("cost", "price")),
}


@pytest.mark.parametrize("phrase", HIDING)
def test_hidden_data_is_refused_until_it_is_compacted_away_or_asked_for(phrase, tmp_path):
    with dr.open("a.zarr", "a") as store:
        add(store, 0)
        HIDING[phrase](store)
        steps = len(store)
    with pytest.raises(dr.InvalidInput, match=r"(?s)diskreplay compact.*--with-hidden") as refusal:
        dr.copy("a.zarr", "public.zarr")
    assert phrase in str(refusal.value)
    assert not (tmp_path / "public.zarr").exists()

    assert dr.copy("a.zarr", "share.zarr", shard=(0, 1)).steps == steps
    assert not has_marker(tmp_path / "share.zarr")
    assert dr.copy("a.zarr", "backup.zarr", with_hidden=True).steps == steps
    assert has_marker(tmp_path / "backup.zarr")

    with dr.open("a.zarr", "a") as store:
        store.compact()
    for name in "public.zarr", "backup.zarr":
        assert dr.copy("a.zarr", name).steps == len(dr.open(name)) == steps
        assert not has_marker(tmp_path / name)


@pytest.mark.parametrize("edit", HARMLESS)
def test_an_edit_that_hides_nothing_needs_no_compacting(edit):
    with dr.open("a.zarr", "a") as store:
        add(store, 0)
        HARMLESS[edit](store)
        assert dr.copy("a.zarr", "public.zarr").steps == len(store)


def test_a_backup_comes_back_with_what_can_be_restored(web):
    with dr.open("a.zarr", "a") as store:
        add(store, 0)
        add(store, 1)
        store.delete([0])
    assert CliRunner().invoke(cli, ["copy", "a.zarr", "backup.zarr"]).exit_code == 1
    assert "has 4 steps" in CliRunner().invoke(cli, ["copy", "a.zarr", "backup.zarr", "--with-hidden"]).output
    with pytest.raises(dr.InvalidInput, match="download the store"):
        dr.copy(f"{web.url}/backup.zarr", "memory://public.zarr")
    assert dr.copy(f"{web.url}/backup.zarr", "back.zarr").steps == 4
    with dr.open("back.zarr", "a") as store:
        store.restore([0])
    assert numbers_in("back.zarr") == [0, 1]


@pytest.mark.parametrize("capacity", range(5, 13))
def test_steps_that_are_both_hidden_and_evicted_count_once(capacity):
    with dr.open("a.zarr", "a", capacity=12) as store:
        for step in range(4):
            store.add_batch(np.full(3, step), np.zeros(3), np.zeros(3), np.full(3, step + 1))
        store.trim(0, 2)
        store.delete([1])
    with dr.open("a.zarr", "a", capacity=12) as store:
        add(store, 1, length=13 - capacity)
    assert dr.copy("a.zarr", "backup.zarr", with_hidden=True).steps == len(dr.open("a.zarr"))


@pytest.mark.parametrize("codecs", [None, {"observation": "zstd", "action": "lz4"}])
def test_evicted_rows_in_the_first_chunk_of_a_ring_stay_behind(codecs, tmp_path):
    with dr.open("a.zarr", "a", capacity=8, codecs=codecs) as store:
        add(store, NUMBER, info={"who": TEXT})
        store.delete([0])
        for number in 1, 2:
            add(store, number)
            store.flush()
    assert has_marker(tmp_path / "a.zarr")
    dr.copy("a.zarr", "public.zarr")
    assert not has_marker(tmp_path / "public.zarr")
    append("public.zarr", 3)
    dr.copy("public.zarr", "again.zarr")
    assert numbers_in("again.zarr") == [2, 3]
    assert dr.verify("again.zarr")


def test_a_ring_of_video_keeps_the_frames_that_its_first_row_builds_on():
    pytest.importorskip("av")
    images = footage(0, 16)
    with dr.open("a.zarr", "a", capacity=5, codecs="h264") as store:
        for step in range(15):
            store.add(images[step], step, 0.0, images[step + 1])
            if step % 3 == 0:
                store.flush()
                dr.copy("a.zarr", f"{step}.zarr")
                np.testing.assert_equal(dr.open(f"{step}.zarr").episode(0), dr.open("a.zarr").episode(0))
                assert dr.verify(f"{step}.zarr")


@pytest.mark.parametrize("starts_afresh", [False, True])
def test_a_reader_of_an_earlier_upload_never_gets_the_zeros(web, starts_afresh):
    with dr.open("a.zarr", "a", capacity=8) as store:
        for number in 1, 2, 3, 4:
            add(store, number)
            store.flush()
            if starts_afresh:
                shutil.rmtree("www.zarr", ignore_errors=True)
            dr.copy("a.zarr", "www.zarr")
            if number == 2:
                remote = dr.open(f"{web.url}/www.zarr")
    assert dr.Sampler(remote, 64).sample()["action"].all()


def test_an_update_leaves_the_rows_that_readers_of_the_target_may_still_count():
    fsspec = pytest.importorskip("fsspec")
    with dr.open("a.zarr", "a", capacity=8) as store:
        for number in range(1, 7):
            add(store, number)
            store.flush()
            if number in (1, 5, 6):
                dr.copy("a.zarr", "memory://ring.zarr")
    files = fsspec.filesystem("memory")
    actions = np.frombuffer(files.cat_file("ring.zarr/parts/0/action/c.0"), np.int64)
    files.rm("ring.zarr", recursive=True)
    assert actions[:24:4].tolist() == [1, 0, 0, 4, 5, 6]


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("length", [100, 400_000])
def test_what_was_never_committed_stays_behind(kind, is_closed, length, tmp_path):
    source, target = (tmp_path / f"{name}{kind.suffix}" for name in ("a", "public"))
    with dr.open(source, "a", **kind.options) as store:
        store.update_attrs({"note": f"{'.' * 2000}{TEXT}"})
        add(store, 0)
        store.flush()
        with suppress(KeyError), store.transaction():
            for _ in range(3):
                add(store, NUMBER, length)
            raise KeyError
        add(store, 1)
        store.update_attrs({"note": "public"})
        store.close() if is_closed else store.flush()
        dr.copy(source, target)
    assert not has_marker(target)
    assert numbers_in(target) == [0, 1]
    assert dr.verify(target)


def clear(path):
    with dr.open(path, "a") as store:
        store.clear()


LOSING_THE_EVIDENCE = {
    "compact": curate,
    "compact the new episode away": lambda path: curate(path, -1),
    "clear": clear,
    "evict": lambda path: [append(path, 9, length=50) for _ in range(3)],
}


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr("diskreplay.storage.backend.CHUNK_BYTES", 80)
    with dr.open("start.zarr", "a", capacity=50) as store:
        for number in range(3):
            add(store, number)
    dr.copy("start.zarr", "bucket.zarr")
    return "bucket.zarr"


@pytest.mark.parametrize("how", LOSING_THE_EVIDENCE)
@pytest.mark.parametrize("second", ["a download", "a duplicate of the first", "the original"])
def test_another_person_s_upload_is_never_overwritten(bucket, how, second):
    dr.copy(bucket, "first.zarr")
    if second == "the original":
        shutil.move("start.zarr", "second.zarr")
    elif second == "a download":
        dr.copy(bucket, "second.zarr")
    else:
        shutil.copytree("first.zarr", "second.zarr")
    append("first.zarr", 3)
    dr.copy("first.zarr", bucket)
    append("second.zarr", 4)
    LOSING_THE_EVIDENCE[how]("second.zarr")
    with pytest.raises(dr.AlreadyExists, match="not overwritten"):
        dr.copy("second.zarr", bucket)
    assert numbers_in(bucket) == [0, 1, 2, 3]


@pytest.mark.parametrize("how", LOSING_THE_EVIDENCE)
def test_one_line_of_work_goes_on_through_any_number_of_places(bucket, how):
    dr.copy(bucket, "mirror.zarr")
    shutil.move("start.zarr", "renamed.zarr")
    for writer in "renamed.zarr", "job.zarr", "renamed.zarr":
        dr.copy(bucket, writer)
        append(writer, 5, 6)
        LOSING_THE_EVIDENCE[how](writer)
        dr.copy(writer, bucket)
        assert numbers_in(bucket) == numbers_in(writer)
    dr.copy(bucket, "mirror.zarr")
    assert numbers_in("mirror.zarr") == numbers_in(bucket)


def test_branches_that_end_in_the_same_episodes_are_told_apart():
    append("first.zarr", 0)
    dr.copy("first.zarr", "second.zarr")
    append("first.zarr", 1, *[7] * 70)
    append("second.zarr", 2, *[7] * 70)
    dr.copy("first.zarr", "bucket.zarr")
    with pytest.raises(dr.AlreadyExists, match="has steps that"):
        dr.copy("second.zarr", "bucket.zarr")


BRANCHING = {
    "compacted": curate,
    "appended to": lambda path, number: append(path, number, *[7] * 70),
}


@pytest.mark.parametrize(
    ("how", "upload"), [("compacted", dr.copy), ("compacted", shutil.copytree), ("appended to", dr.copy)]
)
def test_the_cache_never_serves_the_rows_of_another_branch(web, how, upload):
    append("base.zarr", *range(100))
    for number in 3, 20:
        branch = f"{number}.zarr"
        dr.copy("base.zarr", branch)
        BRANCHING[how](branch, number)
        shutil.rmtree("www.zarr", ignore_errors=True)
        upload(branch, "www.zarr")
        assert numbers_in(f"{web.url}/www.zarr") == numbers_in(branch)


def test_an_unfinished_copy_of_another_branch_is_not_built_on():
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    append("base.zarr", *range(100))
    for number in 3, 20:
        dr.copy("base.zarr", f"{number}.zarr")
        curate(f"{number}.zarr", number)
    with pytest.raises(KeyboardInterrupt):
        dr.copy("3.zarr", "bucket.zarr", progress=interrupt)
    dr.copy("20.zarr", "bucket.zarr")
    assert numbers_in("bucket.zarr") == numbers_in("20.zarr")


@pytest.fixture
def url(tmp_path):
    files = pytest.importorskip("fsspec").filesystem("memory")
    yield f"memory://{tmp_path.name}/a.zarr"
    files.store.clear()


@pytest.mark.parametrize("host", ["this", "another"])
def test_a_second_copy_stays_away_while_the_first_runs(url, host, monkeypatch):
    """The first takes many times as long as a lease."""

    def start_another(done, total):
        with monkeypatch.context() as patch, pytest.raises(dr.StorageError, match=r"writing memory:.*Wait for it"):
            if host == "another":
                patch.setattr("socket.gethostname", lambda: host)
            dr.copy("second.zarr", url)
        clock.append(clock[-1] + copy_zarr.LEASE_SECONDS * 0.9)

    append("first.zarr", 0)
    dr.copy("first.zarr", "second.zarr")
    append("first.zarr", 1)
    append("second.zarr", 2)
    clock = [time.time()]
    monkeypatch.setattr("time.time", lambda: clock[-1])
    dr.copy("first.zarr", url, progress=start_another)
    assert len(clock) > 3
    assert numbers_in(url) == [0, 1]


@pytest.mark.parametrize("host", ["0", "z"])
def test_of_two_machines_that_start_at_the_same_instant_one_copies(url, host, monkeypatch):
    """The second starts when the first has found the target free, and has yet to write its journal."""
    write_journal = copy_zarr._Update._write_journal

    def start_another_first(update, plan):
        with monkeypatch.context() as patch, pytest.raises(dr.StorageError, match="another copy is writing"):
            patch.setattr(copy_zarr._Update, "_write_journal", write_journal)
            patch.setattr("socket.gethostname", lambda: host)
            patch.setattr("diskreplay.integrations.remote.places._CLAIM_WAIT_SECONDS", 0.2)
            dr.copy("second.zarr", url)
        write_journal(update, plan)

    append("first.zarr", 0, 1)
    append("second.zarr", 2)
    monkeypatch.setattr(copy_zarr._Update, "_write_journal", start_another_first)
    dr.copy("first.zarr", url)
    assert numbers_in(url) == [0, 1]
    assert not [file for file in pytest.importorskip("fsspec").filesystem("memory").store if "copy." in file]


def test_another_machine_takes_over_a_stopped_copy_once_its_lease_has_run_out(url, monkeypatch):
    def interrupt(done, total):
        raise KeyboardInterrupt

    append("a.zarr", 0, 1)
    with pytest.raises(KeyboardInterrupt):
        dr.copy("a.zarr", url, progress=interrupt)
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    with pytest.raises(dr.StorageError, match=r"can take over in \d+ seconds"):
        dr.copy("a.zarr", url)
    later = time.time() + copy_zarr.LEASE_SECONDS
    monkeypatch.setattr("time.time", lambda: later)
    dr.copy("a.zarr", url)
    assert numbers_in(url) == [0, 1]


def test_one_service_s_credentials_never_go_to_another(web, url):
    append("a.zarr", 0)
    with pytest.raises(dr.InvalidInput, match="the other's credentials"):
        dr.copy(f"{web.url}/a.zarr", url, storage_options={"headers": {"Authorization": "Bearer dummy"}})
    assert not web.log
    assert dr.copy(f"{web.url}/a.zarr", url, storage_options={"timeout": 5}).steps == 4
