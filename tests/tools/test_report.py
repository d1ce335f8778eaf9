import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from editing_model import episode, one_kind_is_quick, write
from PIL import Image

import diskreplay as dr
from diskreplay.tools.flags import find, reading
from diskreplay.tools.report import ranges
from diskreplay.tools.report.thumbnails import pictures


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [attrs[name] for _, attrs in self.tags if name in attrs]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.html"


def decode(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/png;base64,")))))


def test_a_clean_store_has_every_chart_and_no_warning(make_store, out):
    store = write(make_store(), [episode(n, n + 2, expert=n < 3) for n in range(8)])
    assert dr.report(store.path, out) == []
    page = Page(out)
    assert "44 steps in 8 episodes" in page.text and "Every step was read" in page.text
    assert "Episode 7: online, highest return" in page.text and "Episode 0: expert, lowest return" in page.text
    titles = page.values("aria-label")
    assert [titles.count(title) for title in ("Returns", "Lengths", "Returns over time", "action")] == [2, 2, 2, 6]
    assert not page.values("href") and not page.values("src")


@one_kind_is_quick
def test_nans_constants_and_duplicates_are_found(make_store, out):
    store, rng = make_store(), np.random.default_rng(0)
    observations = rng.random((4, 6, 3))
    observations[:, :, 1] = 7
    observations[2] = observations[0]
    observations[1, -1, 0] = np.nan
    for number, observation in enumerate(observations):
        store.add_episode(observation=observation, action=np.arange(5), reward=[1, 2, 3, 4, [5, np.inf][number == 3]])
    assert set(dr.report(store, out)) == {
        "observation has 1 NaN value.",
        "observation has constant dimensions: [1].",
        "reward has 1 infinite value.",
        "Episodes with a NaN or infinite return: 3.",
        "1 duplicate episode, by position: 0 = 2.",
    }
    assert "observation has constant dimensions: [1]." in Page(out).text
    assert not any("nan" in path or "inf" in path for path in Page(out).values("d"))


@one_kind_is_quick
def test_duplicates_are_found_across_blocks(make_store, out, monkeypatch):
    monkeypatch.setattr(reading, "BATCH_BYTES", 100)
    almost = episode(1, 50)
    almost.observations[40] += 1
    store = write(make_store(), [episode(1, 50), almost, episode(1, 50)])
    assert dr.report(store, out) == ["1 duplicate episode, by position: 0 = 2."]


@one_kind_is_quick
def test_a_large_store_is_sampled_and_says_so(make_store, out, monkeypatch):
    monkeypatch.setattr(find, "READ_BYTES", 3000)
    monkeypatch.setattr(ranges, "READ_BYTES", 3000)
    monkeypatch.setattr(ranges, "BATCH_BYTES", 1200)
    dr.report(write(make_store(), [episode(n, 100, reward=1) for n in range(10)]), out)
    assert "a random sample of 200 steps" in Page(out).text
    assert "Of 10 episodes that share a length and a return with another, 2 were compared" in Page(out).text


def test_small_fields_are_read_whole_beside_sampled_images(make_store, out, monkeypatch):
    monkeypatch.setattr(ranges, "READ_BYTES", 4096)
    monkeypatch.setattr(ranges, "BATCH_BYTES", 1024)
    store = make_store()
    store.add_episode(observation=np.zeros((201, 16, 16), np.uint8), action=np.append(np.arange(199), np.nan))
    assert set(dr.report(store, out)) == {
        "observation is constant in the 16 steps sampled: always 0.",
        "action has 1 NaN value.",
    }


def test_a_film_strip_spans_the_episode(make_store, out):
    frames = np.random.default_rng(0).integers(256, size=(16, 20, 24, 3), dtype=np.uint8)
    store = make_store()
    store.add_episode(observation={"camera": frames}, action=np.arange(15))
    dr.report(store, out)
    assert np.array_equal([decode(url) for url in Page(out).values("src")], frames[:15:2])


@pytest.mark.parametrize(
    ("shape", "shown"),
    [
        ((20, 24), (20, 24)),
        ((3, 20, 24), (20, 24, 3)),
        ((4, 20, 24), (20, 24)),
        ((20, 24, 1), (20, 24)),
        ((2, 20, 24, 3), (20, 24, 3)),
        ((480, 640, 3), (120, 160, 3)),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_image_layouts_are_drawn_upright(shape, shown, dtype):
    frames = np.random.default_rng(0).integers(256, size=(2, *shape)).astype(dtype)
    assert [decode(url).shape for url in pictures(frames)] == [shown] * 2


@one_kind_is_quick
def test_users_text_stays_text(make_store, out):
    text = '"><script>alert(1)<script> & <b id=x>'
    store = make_store("<i>store")
    observation = {text: np.zeros((3, 2)), text + "eye": np.zeros((3, 16, 16), np.uint8)}
    store.add_episode(observation=observation, action=np.zeros(2), info={text: text})
    dr.report(store, out)
    page = Page(out)
    assert not {"script", "i"} & {tag for tag, _ in page.tags} and not page.values("id")
    assert f"{text}: {text}" in page.text and f"observation/{text}" in page.values("aria-label")


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0, 1e-320, 1e17, 1.7e308])
@pytest.mark.parametrize("sign", [1, -1])
@one_kind_is_quick
def test_extreme_values_are_drawn(make_store, out, value, sign):
    store = make_store()
    for each in (value, sign * value):
        store.add_episode(observation=np.full((2, 2), each), action=[True], reward=[each])
    dr.report(store, out)
    assert "2 steps in 2 episodes" in Page(out).text
    assert not any("nan" in path or "inf" in path for path in Page(out).values("d"))


def test_an_empty_store_has_a_page(make_store, out):
    assert dr.report(make_store(), out) == ["There are no steps."]
    assert "0 steps" in Page(out).text


@one_kind_is_quick
def test_only_a_page_is_overwritten(make_store, tmp_path):
    (tmp_path / "data.h5").write_text("data")
    with pytest.raises(dr.InvalidInput, match=r"ends in \.html"):
        dr.report(make_store(), tmp_path / "data.h5")
    assert (tmp_path / "data.h5").read_text() == "data"


@pytest.mark.parametrize(
    ("lengths", "rewards", "roles"),
    [
        ([2, 4, 3], [0, 0, 0], ["1: online, longest", "2: online, median length", "0: online, shortest"]),
        ([3, 3, 3], [0, 0, 0], ["0: online, the first", "1: online, the middle one", "2: online, the last"]),
        ([1, 1, 1], [1, 0, 1], ["0: online, highest return, tied with 1 other", "1: online, lowest return"]),
    ],
)
@one_kind_is_quick
def test_tied_returns_are_not_ranked(make_store, out, lengths, rewards, roles):
    episodes = [episode(n, lengths[n], reward=rewards[n]) for n in range(3)]
    dr.report(write(make_store(), episodes), out)
    page = Page(out)
    assert re.findall(r"Episode (\d: .*?) id \d", page.text) == roles
    assert ("Returns" in page.values("aria-label")) == any(rewards)
