"""A ring evicts episodes, and so shifts positions, while a tool reads it."""

import itertools
import re

import numpy as np
import pytest
from editing_model import episode, read, write

import diskreplay as dr
from diskreplay.formats.filters import Filters
from diskreplay.tools import describe
from diskreplay.tools.flags import reading
from diskreplay.tools.report import charts, ranges

LENGTH = 12


def numbered(number):
    return episode(number, LENGTH, reward=number, info={"take": number})


@pytest.fixture
def ring(tmp_path):
    with dr.open(tmp_path / "ring.zarr", "a", capacity=20 * LENGTH) as store:
        yield write(store, map(numbered, range(20)))


def record_after_each_call(monkeypatch, ring, owner, name, episodes=1):
    """Stand in for a recorder that runs meanwhile, at the same points in every run."""
    original = getattr(owner, name)
    numbers = itertools.count(20)

    def then_record(*arguments, **options):
        result = original(*arguments, **options)
        write(ring, map(numbered, itertools.islice(numbers, episodes)))
        return result

    monkeypatch.setattr(owner, name, then_record)


@pytest.mark.parametrize("own_handle", [True, False])
@pytest.mark.parametrize(
    ("owner", "name", "episodes"), [(ranges.Ranges, "add", 2), (charts, "lines", 1), (charts, "trend", 25)]
)
def test_a_report_shows_each_episode_under_its_own_caption(
    ring, tmp_path, monkeypatch, own_handle, owner, name, episodes
):
    plotted = []
    lines = charts.lines

    def note_reward(title, x_label, steps, columns):
        if title == "reward":
            plotted.append(int(columns[0, 0]))
        return lines(title, x_label, steps, columns)

    monkeypatch.setattr(charts, "lines", note_reward)
    monkeypatch.setattr(reading, "BATCH_BYTES", 6000)
    record_after_each_call(monkeypatch, ring, owner, name, episodes)
    dr.report(ring if own_handle else ring.path, tmp_path / "report.html")

    page = (tmp_path / "report.html").read_text()
    shown = re.findall(r"<h3>Episode (\d+):.*?take: (\d+).*?(?=<h3>|</body>)", page, re.S)
    assert all(position == take for position, take in shown)
    assert set(plotted) <= {int(take) for _, take in shown}
    assert plotted[:1] == [19] or episodes > 1


def test_reading_goes_on_after_the_episodes_that_were_evicted(ring, monkeypatch):
    monkeypatch.setattr(reading, "BATCH_BYTES", 700)
    ids = ring.episodes["id"]
    seen = []
    for episode_id, rows in reading.whole_episodes(ring, ids, [("reward",)]):
        assert rows["reward",].tolist() == [ids.tolist().index(episode_id)] * LENGTH
        if not seen:
            write(ring, map(numbered, range(20, 25)))
        seen.append(episode_id)
    assert np.array_equal(seen, [ids[0], *ids[5:]])


def test_the_list_of_episodes_keeps_its_positions(ring, monkeypatch):
    monkeypatch.setattr(describe, "EPISODES_AT_ONCE", 4)
    rows = describe.listing(ring)
    first = next(rows)
    write(ring, map(numbered, range(20, 26)))
    assert [(row["position"], row["take"]) for row in (first, *rows)] == [(n, n) for n in (0, 1, 2, 3, *range(6, 20))]


def test_resample_writes_the_episodes_that_it_chose(ring, tmp_path, monkeypatch):
    record_after_each_call(monkeypatch, ring, Filters, "_passing")
    dr.resample(ring, tmp_path / "out.zarr", where={"take": [7, 8]}, min_return=8 * LENGTH)
    assert read(tmp_path / "out.zarr") == [numbered(8)]
