"""`Store.record`."""

import threading

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.store.staging import arena
from diskreplay.store.view import handle_of
from diskreplay.store.write import buffer_rows, writer


def add(take, numbers, **last):
    frame = np.zeros(3)  # a camera hands out the same array again and again
    for number in numbers:
        frame[:] = number
        take.add({"frame": frame}, number, subtask=f"part {number // 2}", **(last if number == numbers[-1] else {}))


def test_a_take_ends_truncated_terminated_or_cut(make_store):
    store = make_store()
    with store.record(info={"task": "fold"}, expert=True) as take:
        add(take, range(5), info={"success": True})
    assert len(dr.open(store.path)) == 5
    with store.record() as take:
        add(take, range(3), terminated=True)
        with pytest.raises(dr.InvalidInput, match="has ended"):
            add(take, [3])
    with pytest.raises(KeyboardInterrupt), store.record() as take:
        add(take, range(1))
        raise KeyboardInterrupt
    with store.record():
        pass

    reader = dr.open(store.path)
    assert reader.episodes["end"].tolist() == ["truncated", "terminated", "cut"]
    assert reader.episodes["length"].tolist() == [5, 3, 1]
    assert reader.episodes["expert"].tolist() == [True, False, False]
    assert not reader.episodes["final"].any()
    assert reader.episode_info(0) == {"task": "fold", "success": True}
    episode = reader.episode(0)
    assert episode["observation"]["frame"][:, 0].tolist() == episode["action"].tolist() == [0, 1, 2, 3, 4]
    assert episode["subtask"].tolist() == ["part 0", "part 0", "part 1", "part 1", "part 2"]
    assert not dr.verify(store.path).problems


@pytest.mark.parametrize("steps", [1, 4])
def test_a_discarded_take_leaves_no_episode(make_store, steps):
    store = make_store()
    for keeps in True, False, True:
        with store.record() as take:
            add(take, range(3 if keeps else steps))
            store.flush()
            if not keeps:
                take.discard()
    assert store.episodes["length"].tolist() == dr.open(store.path).episodes["length"].tolist() == [3, 3]


def test_a_refused_step_leaves_the_take_as_it_was(make_store):
    store = make_store()
    with store.record() as take:
        add(take, range(2))
        with pytest.raises(dr.InvalidInput, match="shape"):
            take.add({"frame": np.zeros(3)}, [1, 2])
        add(take, range(2, 4))
    assert store.episode(0)["action"].tolist() == [0, 1, 2, 3]


def test_takes_and_adds_keep_apart_and_a_take_can_be_discarded_later(tmp_path):
    with dr.open(tmp_path / "a.zarr", "a") as store:
        with store.record() as left, store.record() as right:
            for step in range(4):
                left.add(step, 1)
                right.add(step, 2)
                store.add(step, 3, None, step + 1)
        assert sorted(store.episode(position)["action"].tolist() for position in range(3)) == [
            [n] * 4 for n in (1, 2, 3)
        ]
        left.discard()
        assert [store.episode(position)["action"][0] for position in range(store.num_episodes)] == [3, 2]


def test_no_add_waits_for_a_commit_that_is_two_seconds_behind(tmp_path, monkeypatch):
    pytest.importorskip("simplejpeg")
    may_encode = threading.Event()
    encode = buffer_rows.encode_staged
    in_time = []

    def held_up(*arguments):
        in_time.append(may_encode.wait(60))
        return encode(*arguments)

    monkeypatch.setattr(buffer_rows, "encode_staged", held_up)
    monkeypatch.setattr(arena, "BUFFER_BYTES", 1)  # as if the frames were large
    monkeypatch.setattr(writer, "COMMIT_SECONDS", 1e6)
    with dr.open(tmp_path / "a.zarr", "a", codecs="jpeg") as store, store.record() as take:
        for step in range(90):
            take.add(np.full((48, 64, 3), step, np.uint8), step)
            if step == 30:
                handle_of(store).write(writer.Writer.rotate)  # as the timer would
        may_encode.set()
    assert in_time and all(in_time)
    assert store.episode(0)["action"].tolist() == list(range(90))


def test_a_video_take_spans_commits(tmp_path):
    pytest.importorskip("av")
    with dr.open(tmp_path / "a.zarr", "a", codecs="h264") as store, store.record() as take:
        for step in range(7):
            take.add(np.full((48, 64, 3), 30 * step, np.uint8), step)
            if step % 3 == 0:
                store.flush()
    assert np.allclose(store.episode(0)["observation"].mean((1, 2, 3)), 30 * np.arange(7), atol=4)
    assert not dr.verify(store.path).problems


def test_an_undone_transaction_takes_back_its_own_steps_and_no_others(store):
    with store.record(info={"task": "fold"}) as take:
        add(take, range(2))
        with pytest.raises(KeyError), store.transaction():
            add(take, range(2, 4), info={"success": False})
            raise KeyError
        add(take, range(4, 6))
    episodes = [store.episode(position)["action"].tolist() for position in range(store.num_episodes)]
    assert [action for episode in episodes for action in episode] == [0, 1, 4, 5]
    assert not any({1, 4} <= set(episode) for episode in episodes)
    assert store.episode_info(-1) == {"task": "fold"}


def add_a_take(store):
    with store.record() as take:
        add(take, range(2))


@pytest.mark.parametrize("write", [add_a_take, lambda store: store.update_attrs({"fps": 30})])
def test_discarding_in_hdf5_takes_no_other_write_along(tmp_path, write):
    with dr.open(tmp_path / "before.h5", "a") as store, store.record() as take:
        add(take, range(3))
        write(store)
        with pytest.raises(dr.InvalidInput, match="other writes too"):
            take.discard()
    with dr.open(tmp_path / "after.h5", "a") as store, store.record() as take:
        add(take, range(3))
        take.discard()
        write(store)
    before, after = dr.open(tmp_path / "before.h5"), dr.open(tmp_path / "after.h5")
    assert len(after) or after.attrs
    assert (len(before), before.attrs) == (len(after) + 3, after.attrs)


def test_a_take_that_became_a_demonstration_is_not_discarded_in_vain(store):
    with store.record() as deleted:
        add(deleted, range(2))
    store.delete([0])
    deleted.discard()
    with store.record() as take:
        add(take, range(3))
    store.mark_expert([0])
    with pytest.raises(dr.InvalidInput, match="another id"):
        take.discard()


def test_the_fields_stay_while_a_take_is_open(store):
    add_a_take(store)
    store.rename("subtask", "stage")
    store.tag("renamed")
    store.rename("stage", "subtask")
    edits = store.undo, lambda: store.revert("renamed"), lambda: store.drop("subtask")
    with store.record() as take:
        add(take, range(3))
        for edit in *edits, lambda: store.rename("observation/frame", "observation/image"):
            with pytest.raises(dr.InvalidInput, match="after the take"):
                edit()
    assert store.episode(1)["subtask"].tolist() == ["part 0", "part 0", "part 1"]
