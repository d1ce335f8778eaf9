"""Edits that something else lands in: another writer's commit, or a signal handler's flush or close."""

import shutil

import numpy as np
import pytest
from interrupting import Interrupter

import diskreplay as dr
from diskreplay.storage import disk
from diskreplay.store.write import layer_rows


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda descriptor: None)
    path = tmp_path / "store.zarr"
    with dr.open(path, "a") as store:
        for first in (0, 4):
            add_episode(store, first)
    return path


def add_episode(store, first):
    numbers = np.arange(first, first + 4)
    return store.add_episode(np.arange(first, first + 5), numbers, np.ones(4), count=numbers)


def values(path, name):
    with dr.open(path) as reader:
        return [value for block in reader.blocks([name]) for value in block.data[name,].tolist()]


@pytest.mark.parametrize("name", ["action", "count"])
@pytest.mark.parametrize("recorder", ["the same", "another", "another that has closed"])
def test_a_derive_that_changes_a_dtype_never_blanks_steps_added_meanwhile(path, name, recorder):
    with dr.open(path, "a") as store, dr.open(path, "a") as other:

        def halve(batch):
            add_episode(store if recorder == "the same" else other, 8)
            if "closed" in recorder:
                other.close()
            return batch[name] / 2

        with pytest.raises(dr.StorageError):
            store.derive(name, halve)
    assert sorted(values(path, name)) == list(range(12))


def test_a_derive_never_drops_updates_of_steps_added_meanwhile(path, monkeypatch):
    monkeypatch.setattr(layer_rows, "LEAST_CLEANED_ROWS", 4)
    with dr.open(path, "a") as store:
        store.update([0], reward=[2.0])

        def relabel(batch):
            ids = add_episode(store, 8)
            for reward in range(8):  # enough for the oldest updates to be freed
                store.update(ids, reward=np.full(4, reward))
                store.flush()
            return np.zeros(len(batch["id"]))

        with pytest.raises(dr.StorageError, match="again"):
            store.derive("reward", relabel)
    assert values(path, "reward") == [2] + [1] * 7 + [7] * 4


def test_a_derive_never_undoes_one_that_began_later(path):
    with dr.open(path, "a") as store:

        def relabel(batch):
            add_episode(store, 8)
            store.derive("reward", lambda batch: batch["reward"] * 5)
            return np.zeros(len(batch["id"]))

        with pytest.raises(dr.StorageError, match="again"):
            store.derive("reward", relabel)
    assert values(path, "reward") == [5] * 12


EDITS = {
    "set_info": lambda store: store.set_info([0, -1], success=True),
    "delete": lambda store: store.delete([0]),
    "restore": lambda store: store.restore(store.deleted["id"]),
    "trim": lambda store: store.trim(0, 1, -1),
    "mark_expert": lambda store: store.mark_expert([0]),
    "derive": lambda store: store.derive("reward", lambda batch: batch["reward"] * 2),
    "update": lambda store: store.update([0, 1], reward=[3.0, 4.0], latent=[5.0, 6.0]),
    "rename": lambda store: store.rename("count", "total"),
    "drop": lambda store: store.drop("count"),
    "compact": lambda store: store.compact(),
}


def contents(path):
    """Fields that are all zeros are left out, since a field is declared before it gets its values."""
    with dr.open(path) as reader:
        return [
            (
                {name: rows.tolist() for name, rows in reader.episode(position).items() if np.any(rows)},
                reader.episode_info(position),
            )
            for position in range(reader.num_episodes)
        ]


@pytest.mark.parametrize("tries", [pytest.param(1, id="some"), pytest.param(6, id="more", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("saving", ["flush", "close"])
@pytest.mark.parametrize("name", EDITS)
def test_a_handler_inside_an_edit_saves_every_add_and_the_edit_is_whole_or_absent(path, name, saving, tries):
    def attempt(edit, moment):
        copy = path.with_name("copy.zarr")
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(path, copy)
        with dr.open(copy, "a") as store:
            store.delete([1])
            add_episode(store, 8)

            def handler():
                getattr(store, saving)()
                assert 11 in values(copy, "action")

            interrupter = Interrupter(moment, handler)
            has_returned = False
            try:
                with interrupter:
                    edit(store)
                has_returned = True
            except (dr.ReadOnly, dr.StorageError) as error:
                assert "closed" in str(error) and saving == "close"
        assert not dr.verify(copy).problems
        return contents(copy), has_returned, interrupter.moments

    before, _, _ = attempt(lambda store: None, None)
    after, _, moments = attempt(EDITS[name], None)
    for turn in range(tries):
        found, has_returned, _ = attempt(EDITS[name], moments * (2 * turn + 1) // (2 * tries))
        assert found == after or (found == before and not has_returned)


def replace_count(path):
    with dr.open(path, "a") as editor:
        editor.rename("count", "old_count")
        editor.derive("count", lambda batch: -batch["action"])


def test_an_update_follows_a_name_that_another_writer_has_given_to_a_new_field(path):
    with dr.open(path, "a") as store:
        replace_count(path)
        store.update([1], count=[100])
    assert values(path, "count")[:3] == [0, 100, -2]
    assert values(path, "old_count") == list(range(8))


ADDS = {
    "add": lambda store, number: store.add(0, 0, 1.0, 1, count=number, cost=1.0),
    "add_batch": lambda store, number: store.add_batch([0], [0], [1.0], [1], count=[number], cost=[1.0]),
    "add_episode": lambda store, number: store.add_episode([0, 1], [0], [1.0], count=[number], cost=[1.0]),
}


@pytest.mark.parametrize("name", ADDS)
def test_a_recorder_follows_a_name_that_another_writer_has_given_to_a_new_field(path, name):
    with dr.open(path, "a") as store, dr.open(path, "a") as editor:
        ADDS[name](store, 8)
        store.flush()
        editor.drop("cost")
        replace_count(path)
        for number in (9, 10, 11):
            ADDS[name](store, number)
            store.flush()
    assert values(path, "count")[-2:] == [10, 11]  # all but the commit at which it learns of the edit


def add_fresh_then(edit, *names):
    def meddle(store):
        store.update([0], fresh=[1])
        getattr(store, edit)(*names)

    return meddle


NAME_TAKERS = {
    "renamed to": lambda store: store.rename("count", "fresh"),
    "added and renamed": add_fresh_then("rename", "fresh", "stale"),
    "added and dropped": add_fresh_then("drop", "fresh"),
}


@pytest.mark.parametrize("how", NAME_TAKERS)
@pytest.mark.parametrize("flush", [False, True])
def test_a_transaction_is_refused_if_its_new_field_loses_its_name(path, how, flush):
    with dr.open(path, "a") as store, dr.open(path, "a") as other:
        with pytest.raises(dr.StorageError, match="Redo it"), store.transaction():
            store.add_episode([8, 9], [8], [1.0], fresh=[70])
            if flush:
                store.flush()
            NAME_TAKERS[how](other)
        assert values(path, "action") == list(range(8))
        with store.transaction():
            store.add_episode([8, 9], [8], [1.0], fresh=[70])
    assert values(path, "fresh")[8:] == [70]
