"""The viewer's server, asked as its page asks it. test_viewer_browser.py drives the page itself."""

import email
import io
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname, urlopen
from uuid import uuid4

import numpy as np
import pytest
from browser import viewer
from editing_model import contents, invoke
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from web_server import serving_folder

import diskreplay as dr
from diskreplay.tools.viewer import index, listing, player
from diskreplay.tools.viewer.app import make_app

TOKEN = "secret"
TASKS = ["lift", 'say "hi" \\ it\'s', "Fold Towel"]


class Page:
    def __init__(self, store, editable=False):
        self.path = store.path
        self.client = make_app(store, TOKEN, editable=editable).test_client()

    def ask(self, path, **query):
        return self.client.get(f"/api/{path}", query_string={"token": TOKEN, **query})

    def get(self, path, **query):
        response = self.ask(path, **query)
        assert response.status_code == 200, response.text
        return response.json

    def ids(self, q="", **query):
        return [row["id"] for row in self.get("episodes", q=q, **query)["rows"]]

    def edit(self, episode=None, **edit):
        return self.client.post(f"/api/edits?token={TOKEN}", json={"key": str(uuid4()), "id": episode, **edit})

    def clip(self, episode, start, stop, **query):
        """Return the values of these steps, and each camera's frames."""
        scales = [camera["scale"] for camera in self.get(f"episodes/{episode}/fields")["cameras"]]
        response = self.ask(f"episodes/{episode}/clip/{start}/{stop}", scales=json.dumps(scales), **query)
        assert response.status_code == 200, response.text
        form = email.message_from_bytes(f"Content-Type: {response.content_type}\r\n\r\n".encode() + response.data)
        values, *pictures = (part.get_payload(decode=True) for part in form.get_payload())
        clip = json.loads(values)
        count = clip["stop"] - clip["start"]
        return clip, [np.array(np.split(np.asarray(Image.open(io.BytesIO(each))), count)) for each in pictures]

    def frames(self, episode, start=0):
        return self.clip(episode, start, start + player.CLIP_FRAMES)[1][0]

    def walk(self, **query):
        """The ids in the order in which J, or with `backwards` K, comes to them."""
        place = {"cursor": None}
        while place := self.get("neighbour", cursor=place["cursor"], **query):
            yield place["id"]


def add(store, length, reward=0.0, **options):
    store.add_episode(np.arange(length + 1.0), np.arange(length), np.full(length, reward), **options)


@pytest.fixture
def store(tmp_path):
    with dr.open(tmp_path / "store.zarr", "a") as store:
        yield store


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """A page on 40 varied episodes, and the same episodes as a list."""
    rng = np.random.default_rng(0)
    episodes = []
    with dr.open(tmp_path_factory.mktemp("viewer") / "listed.zarr", "a") as store:
        for _ in range(40):
            info = {"task": str(rng.choice(TASKS)), "success": bool(rng.random() < 0.6), "seed": int(rng.integers(3))}
            info = {key: value for key, value in info.items() if rng.random() < 0.8}
            length, reward, expert, ends = int(rng.integers(1, 6)), int(rng.integers(-1, 2)), *(rng.random(2) < 0.5)
            add(store, length, float(reward), expert=bool(expert), terminated=bool(ends), info=info)
            end = "terminated" if ends else "cut"
            segment = "expert" if expert else "online"
            episodes.append({"length": length, "return": length * reward, "end": end, "segment": segment, **info})
    with dr.open(store.path) as store:
        yield Page(store), [each | {"id": id} for each, id in zip(episodes, store.episodes["id"].tolist(), strict=True)]


TERMS = {
    "length>=3": lambda each: each["length"] >= 3,
    "return<-0.5": lambda each: each["return"] < 0,
    "end!=cut": lambda each: each["end"] != "cut",
    "segment=expert": lambda each: each["segment"] == "expert",
    "success=false": lambda each: each.get("success") is False,
    "success=": lambda each: "success" not in each,
    "seed=0": lambda each: each.get("seed") == 0,
    "seed!=1": lambda each: each.get("seed", 1) != 1,
    "task!=": lambda each: "task" in each,
    r'task="say \"hi\" \\ it' + "'s\"": lambda each: each.get("task") == TASKS[1],
    "it's": lambda each: each.get("task") == TASKS[1],
    '"fold t"': lambda each: each.get("task") == TASKS[2],
    "cut": lambda each: False,  # a word is sought only in info
    "note=": lambda each: True,
}


@settings(max_examples=40)
@given(
    terms=st.lists(st.sampled_from(list(TERMS)), max_size=2),
    sort=st.sampled_from(["id", "length", "return", "end", "segment", "task", "success", "seed"]),
    descending=st.booleans(),
)
def test_the_table_filters_sorts_and_counts_like_a_list(listed, terms, sort, descending):
    page, episodes = listed
    kept = [each for each in episodes if all(TERMS[term](each) for term in terms)]
    ordered = sorted((each for each in kept if sort in each), key=lambda each: each[sort], reverse=descending)
    ordered += [each for each in kept if sort not in each]
    query = " ".join(terms)
    listing = {"q": query, "sort": sort} | ({"descending": 1} if descending else {})
    ids = [each["id"] for each in ordered]
    assert page.ids(**listing) == list(page.walk(**listing)) == list(page.walk(**listing, backwards=1))[::-1] == ids

    def counts(some):
        labels = [each["success"] for each in some if "success" in each]
        return {"episodes": len(some), "labelled": len(labels), "successes": sum(labels)}

    summary = page.get("summary", q=query)
    assert summary.items() >= (counts(kept) | {"steps": sum(each["length"] for each in kept)}).items()
    by_task = {task: counts([each for each in kept if each.get("task") == task]) for task in TASKS}
    assert {each.pop("task"): each for each in summary["tasks"]} == {t: c for t, c in by_task.items() if c["episodes"]}


@pytest.fixture
def read(monkeypatch):
    """The episodes whose info has been parsed."""
    read = []
    fill = index.fill_from_info
    monkeypatch.setattr(index, "fill_from_info", lambda *given: read.extend(given[-1]) or fill(*given))
    return read


def test_a_page_reads_only_its_own_info(listed, read, monkeypatch):
    page, episodes = listed
    monkeypatch.setattr(listing, "PAGE_ROWS", 7)
    with dr.open(page.path) as store:
        found = Page(store).get("episodes", around=episodes[16]["id"])
    assert [dict(row["cells"]).get("task") for row in found["rows"]] == [each.get("task") for each in episodes[14:21]]
    assert found["offset"] == 14 and not read


AWKWARD = st.text('a"\\:, {}\né', max_size=6) | st.sampled_from(['"task": "x"', '{"task": 1}'])


@settings(max_examples=15)
@given(st.lists(st.dictionaries(st.sampled_from(["task", 'a"task', "my task"]), AWKWARD), min_size=1, max_size=6))
def test_any_task_is_counted_and_found(tmp_path_factory, infos):
    with dr.open(tmp_path_factory.mktemp("tasks") / "store.zarr", "a") as store:
        for info in infos:
            add(store, 1, truncated=True, info=info, said=['"task": "y"'])
        store.flush()
        page = Page(store)
        tasks = Counter(info["task"] for info in infos if "task" in info)
        assert {each["task"]: each["episodes"] for each in page.get("summary")["tasks"]} == tasks
        assert {task: len(page.ids(f"task={json.dumps(task)}")) for task in tasks} == tasks


def test_a_return_is_found_by_the_number_that_is_shown(store):
    for rewards in [0.1], [0.1] * 3, [1234.56], [123456792.0]:
        store.add_episode(np.zeros(len(rewards) + 1), np.zeros(len(rewards)), np.float32(rewards))
    store.flush()
    page = Page(store)
    shown = [dict(row["cells"])["return"] for row in page.get("episodes")["rows"]]
    assert shown == [0.1, 0.3, 1234.56, 123456792]
    assert [page.ids(f"return={value}") for value in shown] == [[episode] for episode in page.ids()]


def test_instructions_count_as_tasks_and_a_step_field_may_be_called_success(store):
    add(store, 2, truncated=True, success=[False, True], info={"language_instruction": "open the drawer"})
    store.flush()
    page = Page(store, editable=True)
    assert page.ids("success=") == [0] and page.edit(0, action="label", success=True).status_code == 200
    assert store.episode_info(0)["is_success"] is True and page.ids("success=") == []
    assert page.get("summary")["tasks"] == [{"task": "open the drawer", "episodes": 1, "labelled": 1, "successes": 1}]


def test_the_review_goes_on_from_where_an_episode_was(store):
    for task in "dbca":
        add(store, 2, truncated=True, info={"task": task})
    store.flush()
    page = Page(store)
    d, b, c, a = page.ids()
    listing = {"q": "success=", "sort": "task"}
    cursor = page.get(f"episodes/{b}/cursor", **listing)
    store.set_info(store.select_ids([a]), success=True)
    store.delete(store.select_ids([b]))
    assert page.get("neighbour", cursor=cursor, **listing)["id"] == c
    assert page.get("neighbour", cursor=cursor, backwards=1, **listing) is None
    assert list(page.walk(also=f"[{a}, {b}]", **listing)) == [a, c, d]


@pytest.mark.parametrize(
    ("query", "message"),
    [("lenght>3", "Use one of: position"), ("length>many", "Give a number"), ("length > 3", "without spaces")],
)
def test_a_mistaken_search_says_what_to_type(listed, query, message):
    response = listed[0].ask("episodes", q=query)
    assert response.status_code == 400 and message in response.text


def test_the_table_follows_a_ring_from_when_it_is_empty(tmp_path):
    with dr.open(tmp_path / "ring.zarr", "a", capacity=12) as ring, dr.open(ring.path) as reader:
        page = Page(reader)
        assert page.ids() == [] and page.get("summary")["episodes"] == page.get("flags")["count"] == 0
        for number in range(5):
            add(ring, 4, truncated=True, info={"position": number})
            ring.flush()
            assert page.ids() == ring.episodes["id"].tolist()
        evicted, *kept = page.ids("info.position>0")
        add(ring, 4, truncated=True)
        ring.flush()
        assert "evicted" in page.ask(f"episodes/{evicted}").text
        assert [row["id"] for row in page.get("episodes", q="info.position>0")["rows"]] == kept


def test_counts_follow_another_writer_and_read_only_what_it_changed(store, read):
    for _ in range(20):
        add(store, 2, truncated=True, info={"success": False})
    store.flush()
    with dr.open(store.path) as reader:
        page = Page(reader)

        def counts():
            store.flush()
            read.clear()
            summary = page.get("summary")
            return summary["successes"], summary["labelled"], len(read)

        assert counts() == (0, 20, 20)
        store.add(0.0, 0, 0.0, 1.0, info={"success": False})
        assert counts() == (0, 21, 1)
        store.add(1.0, 0, 0.0, 2.0, True, info={"success": True})
        assert counts() == (1, 21, 1)
        store.set_info([3, 4], success=True)
        assert counts() == (3, 21, 2)
        store.set_info([3], success=None, task="new")
        store.delete([0])
        assert counts() == (2, 19, 21)  # the episode that was edited, and then the new column
        assert page.ids("task=new") == [store.episodes["id"][2]]


def test_a_store_at_a_url(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("DISKREPLAY_CACHE", str(tmp_path / "cache"))
    with dr.open(tmp_path / "far.zarr", "a", compress=True) as store, serving_folder(tmp_path) as server:
        store.add_episode(COLOUR, np.zeros(20), info={"task": "lift"})
        store.flush()
        url = f"{server.url}/far.zarr?signature=private"
        assert "Leave out --edit" in invoke("view", url, "--edit").output
        with dr.open(url) as far:
            page = Page(far)
            assert page.get("store")["name"] == "far.zarr"
            assert np.array_equal(page.frames(page.ids("lift")[0]), COLOUR[:16])
            store.set_info([0], task="fold")
            assert page.ids("fold") == [0] and page.get("flags")["sample"] is None


def test_an_episode_has_exact_named_values_and_its_flags(store):
    state = np.clip(np.arange(41.0), 20, None)[:, None] * [1, -1]
    extras = {"grip": np.float32([np.inf, 1234.56, *[0] * 37, np.nan]), "time": 2**60 + np.arange(40)}
    for seed in 1, 2**60 + 1:
        store.add_episode(state, np.zeros((40, 16, 26)), **extras, info={"seed": seed})
    names = {"observation": ["pan", "tilt"], "grip": ["too", "many"]}
    store.update_attrs({"names": names, "units": {"observation": "rad"}})
    store.flush()
    page = Page(store)
    page.get("flags")
    assert dict(page.get("summary")["flags"]).items() >= {"duplicate": 1, "idle start": 2, "not finite": 2}.items()
    assert dict(page.get("summary", q="seed=1")["flags"])["idle start"] == 1
    assert page.ids("flag=dup") == page.ids("flag!=")[1:] and page.ids("flag=") == []

    second = page.ids()[1]
    assert page.get(f"episodes/{second}")["info"] == [["seed", str(2**60 + 1)]]
    clip, cameras = page.clip(second, 0, 2, firsts='{"action": 400}')
    numbers = clip["numbers"]
    assert not cameras and numbers["action"]["names"] == [f"[15, {column}]" for column in range(10, 26)]
    assert (numbers["observation"]["names"], numbers["observation"]["units"]) == (["pan", "tilt"], ["rad", "rad"])
    assert numbers["grip"]["rows"] == [["inf"], ["1234.56"]] and numbers["time"]["rows"][1] == [str(2**60 + 1)]
    time = page.get(f"episodes/{second}/plots/0/40")["numbers"]["time"]
    assert time["base"] == str(2**60) and time["lines"][0]["lows"] == list(range(40))
    flags = {flag["kind"]: flag["steps"] for flag in page.get(f"episodes/{second}/flags")}
    assert flags.items() >= {"idle start": [0, 21], "not finite": None, "duplicate": None}.items()


def test_plots_of_a_long_episode_keep_what_happens_in_one_step(store):
    length = 300_001
    state, reward, said = np.zeros(length + 1), np.zeros(length), np.full(length, "go", object)
    state[[131_071, 131_072, 200_003]] = -7, 9, np.nan
    reward[-1] = 1
    said[77_777] = "stop"
    store.add_episode(state, np.zeros(length), reward, said=said)
    store.flush()
    plots = Page(store).get(f"episodes/0/plots/0/{length}")
    size = plots["bin_steps"]
    (line,) = plots["numbers"]["observation"]["lines"]
    assert (line["lows"][131_071 // size], line["highs"][131_072 // size]) == (-7, 9)
    assert line["broken"] == [200_003 // size] and plots["numbers"]["reward"]["lines"][0]["highs"][-1] == 1
    assert plots["texts"]["said"] == [[0, "go"], [77_777, "stop"]]
    zoomed = Page(store).get("episodes/0/plots/131070/131074")
    assert zoomed["numbers"]["observation"]["lines"][0]["lows"] == [0, -7, 9, 0]


def test_a_step_keeps_its_number_in_a_ring_and_a_trim_is_noticed(tmp_path):
    with dr.open(tmp_path / "ring.zarr", "a", capacity=30) as ring:
        ring.add_episode(np.arange(21, dtype=np.uint8)[:, None, None] * np.ones((16, 16), np.uint8) + 40, np.arange(20))
        ring.flush()
        page = Page(ring)
        version = page.get("episodes/0")["version"]
        ring.add_episode(np.zeros((16, 16, 16), np.uint8), np.arange(15))
        ring.flush()
        clip, (frames,) = page.clip(0, 0, 16, version=version)
        assert clip["start"] == page.get("episodes/0")["first"] == 5
        assert (
            [int(row[0]) for row in clip["numbers"]["action"]["rows"]] == list(frames[:, 0, 0] - 40) == [*range(5, 16)]
        )
        ring.trim(0, 2, None)
        assert page.ask("episodes/0/plots/0/10", version=version).status_code == 409


COLOUR = np.random.default_rng(0).integers(0, 256, (20, 16, 24, 3), np.uint8)
GREY = COLOUR[..., 0]
LAYOUTS = {
    "colour": (COLOUR, COLOUR),
    "channels first": (COLOUR.transpose(0, 3, 1, 2), COLOUR),
    "floats": (COLOUR.astype(np.float32) / 255, COLOUR),
    "centred floats": (COLOUR.astype(np.float32) / 127.5 - 1, COLOUR),
    "rgba": (np.concatenate([COLOUR, np.full((20, 16, 24, 1), 255, np.uint8)], axis=3), COLOUR),
    "grey": (GREY, GREY),
    "stack first": (np.stack([GREY // 2] * 3 + [GREY], axis=1), GREY),
    "stack last": (np.stack([GREY // 2] * 3 + [GREY], axis=3), GREY),
    "mask": (GREY > 99, 255 * (GREY > 99)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_frames_are_those_of_their_steps(store, layout):
    stored, shown = LAYOUTS[layout]
    store.add_episode(stored, np.zeros(20))
    page = Page(store)
    assert np.array_equal(page.frames(0), shown[:16])
    assert np.array_equal(page.frames(0, start=16), shown[16:])


def test_depth_keeps_one_scale_for_the_episode_and_is_black_where_unmeasured(store):
    depth = np.linspace(500, 3000, 20).astype(np.uint16)[:, None, None] * np.ones((16, 16), np.uint16)
    depth[:, 0, 0] = 0
    depth[:, 0, 1] = 1000
    store.add_episode(depth, np.zeros(20))
    page = Page(store)
    frames = np.concatenate([page.frames(0), page.frames(0, start=16)[:4]]).astype(int)
    assert not frames[:, 0, 0].any()
    assert (frames[:, 0, 1] == frames[0, 0, 1]).all()
    assert (np.diff(frames[:, 5, 5].sum(axis=1)) < 0).all()  # farther is darker


def test_the_depth_scale_covers_a_single_near_frame_and_small_labels_are_told_apart(store):
    depth = np.full((50, 16, 16), 2000, np.uint16)
    depth[7] = 300
    store.add_episode({"depth": depth, "objects": np.tile(np.arange(4, dtype=np.uint8), (50, 16, 4))}, np.zeros(50))
    store.update_attrs({"depth": {"observation/depth": {"depth_unit": "mm"}}})
    page = Page(store)
    camera = page.get("episodes/0/fields")["cameras"][0]
    assert (camera["ends"], camera["unit"]) == ([300, 2000], "mm")
    colours = page.clip(0, 0, 1)[1][1][0, 0, :4]
    assert len(np.unique(colours, axis=0)) == 4 and (colours[1:].max(axis=1) > 128).all()


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_large_frames_of_a_lossy_camera_come_in_order(tmp_path, codec):
    pytest.importorskip({"jpeg": "simplejpeg", "h264": "av"}[codec])
    levels = np.arange(20, 220, 10, dtype=np.uint8)
    with dr.open(tmp_path / "camera.zarr", "a", codecs=codec) as store:
        store.add_episode(levels[:, None, None, None] * np.ones((240, 320, 3), np.uint8), np.zeros(20))
        store.flush()
        assert np.allclose(Page(store).frames(0, start=3).mean(axis=(1, 2, 3)), levels[3:19], atol=3)


@pytest.mark.parametrize(
    ("token", "headers", "status"),
    [
        (TOKEN, {"Host": "127.0.0.1:8000"}, 200),
        (TOKEN, {"Host": "localhost:9999", "Origin": "http://localhost:9999"}, 200),
        ("", {}, 403),
        ("secrét", {}, 403),
        (TOKEN, {"Host": "example.test"}, 403),
        (TOKEN, {"Host": "localhost.example.test"}, 403),
        (TOKEN, {"Origin": "http://example.test"}, 403),
        (TOKEN, {"Origin": "null"}, 403),
        (TOKEN, {"Host": "localhost:8000", "Origin": "http://localhost:8001"}, 403),
    ],
)
def test_only_the_link_and_its_own_page_are_answered(store, token, headers, status):
    store.add_episode(GREY, np.zeros(20))
    client = Page(store, editable=True).client
    query = {"token": token}
    for path in ("/", "/api/store", "/api/episodes", "/api/episodes/0", "/api/episodes/0/fields", "/api/history"):
        with client.get(path, query_string=query, headers=headers) as response:
            assert response.status_code == status
    response = client.post(
        "/api/edits", query_string=query, headers=headers, json={"action": "delete", "id": 0, "key": ""}
    )
    assert response.status_code == status and store.num_episodes == (status != 200)


def test_without_edit_nothing_is_written(listed):
    page, episodes = listed
    before = contents(page.path)
    response = page.edit(episodes[0]["id"], action="delete")
    assert response.status_code == 403 and "--edit" in response.text
    assert contents(page.path) == before


def test_each_edit_reaches_its_episode_and_is_saved_at_once(store):
    for length in (3, 4, 5, 6):
        add(store, length, 1.0, terminated=True, info={"is_success": 0.0})
    store.flush()
    page = Page(store, editable=True)
    first, second, third, fourth = page.ids()

    def saved(episode, **edit):
        response = page.edit(episode, **edit)
        assert response.status_code == 200, response.text
        with dr.open(store.path) as other:
            lengths = other.episodes["length"].tolist()
            return {length: other.episode_info(position) for position, length in enumerate(lengths)}

    assert list(saved(first, action="delete")) == [4, 5, 6]
    assert page.get("deleted")["columns"]["id"] == [first]
    assert saved(second, action="label", success=True)[4] == {"is_success": 1.0}
    assert saved(third, action="label", success=None)[5] == {}
    assert saved(third, action="note", text="slipped", was="")[5] == {"note": "slipped"}
    assert page.ids("slip") == [third] and page.get("summary")["labelled"] == 2
    assert saved(third, action="note", text="", was="slipped")[5] == {}
    assert page.get(f"episodes/{fourth}/outcomes/4/6") == {"rewarded": 2, "reward": 2, "terminates": True}
    seen = [page.get(f"episodes/{fourth}")["version"], 6]
    assert list(saved(fourth, action="trim", start=2, stop=4, seen=seen)) == [4, 5, 2]
    assert page.clip(fourth, 0, 9)[0]["numbers"]["action"]["rows"] == [["2"], ["3"]]
    assert list(saved(first, action="restore")) == [3, 4, 5, 2]
    expert = page.edit(third, action="expert").json["id"]
    assert page.ids("segment=expert length=5") == page.ids("length=5") == [expert]


@pytest.mark.parametrize(
    "edit",
    [
        {"action": "trim", "start": 1, "stop": 3, "seen": 9},
        {"action": "trim", "start": 3, "stop": 1, "seen": 4},
        {"action": "note", "text": "mine", "was": "an older note"},
        {"action": "undo", "entry": 7},
        {"action": "label", "success": "yes"},
        {"action": "note", "text": "x" * 100_000, "was": ""},
        {"action": "clear"},
    ],
    ids=["stale", "backwards", "note", "undo", "text", "huge", "unknown"],
)
def test_a_bad_edit_changes_nothing(store, edit):
    add(store, 4, truncated=True)
    page = Page(store, editable=True)
    seen = [page.get("episodes/0")["version"], edit.get("seen")]
    assert page.edit(0, **edit | {"seen": seen}).status_code in (400, 409, 413)
    assert len(store) == 4 and store.episode_info(0) == {}


def test_a_tag_shows_the_store_as_it_was_and_takes_no_edit(store):
    for task in "lift", "fold":
        add(store, 3, truncated=True, info={"task": task})
    store.tag("v1")
    store.delete([0])
    store.rename("observation", "observation/x")
    page = Page(store, editable=True)
    assert (page.ids("lift"), page.ids("lift", at="v1")) == ([], [0])
    assert not page.get("store", at="v1")["editable"] and page.ask("store", at="v2").status_code == 400
    assert "observation" in page.get("episodes/0/plots/0/3", at="v1")["numbers"]
    refused = page.client.post(f"/api/edits?token={TOKEN}&at=v1", json={"key": "", "id": 1, "action": "delete"})
    assert refused.status_code == 403 and store.num_episodes == 1
    texts = [entry["text"] for entry in page.get("history")["entries"]]
    assert texts == ["rename: old observation, new observation/x", "deletion of id 0"]

    with viewer(store.path, "--at", "v1") as link, urlopen(link.replace("/?", "/api/episodes?")) as reply:
        assert json.load(reply)["total"] == 2

    store.revert("v1")
    assert page.ids("lift") == [0] and page.edit(action="undo", entry=page.get("undo")["number"]).status_code == 200
    assert page.ids("lift") == []


def test_an_hdf5_store_can_be_watched(tmp_path):
    with dr.open(tmp_path / "store.h5", "a") as store:
        add(store, 3, truncated=True, info={"task": "lift"})
    with dr.open(store.path) as store:
        page = Page(store)
        assert page.ids("lift") == [0] and page.get("history")["tags"] == []
        assert page.clip(0, 1, 2)[0]["numbers"]["action"]["rows"] == [["1"]]


def test_an_episode_that_is_being_recorded_is_not_made_expert(store):
    store.add(0.0, 0, 0.0, 1.0)
    store.flush()
    with dr.open(store.path, "a") as own:
        assert "still being recorded" in Page(own, editable=True).edit(0, action="expert").text
        assert own.num_episodes == 1 and not len(own.expert)


def test_the_command_says_why_it_cannot_start(store, tmp_path):
    assert invoke("view", tmp_path / "mistyped.zarr", "--edit").exit_code == 1
    assert not (tmp_path / "mistyped.zarr").exists()
    dr.open(tmp_path / "store.h5", "a").close()
    assert "diskreplay convert" in invoke("view", tmp_path / "store.h5", "--edit").output
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in invoke("view", store.path, "--port", taken.getsockname()[1]).output


def test_the_browser_gets_the_token_from_a_private_file_and_not_from_its_command_line(store):
    command = [sys.executable, "-m", "diskreplay_cli.main", "view", store.path]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"BROWSER": "echo"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    ) as process:
        try:
            _, link, arguments = (process.stdout.readline().strip() for _ in range(3))
            assert link.split("token=")[1] not in arguments
            page = Path(url2pathname(urlsplit(arguments).path))
            assert f"url={link}" in page.read_text()
            assert page.stat().st_mode & 0o077 == 0
        finally:
            process.send_signal(signal.SIGINT)
    assert not page.exists()


def test_the_server_answers_with_over_a_thousand_files_open(store):
    store.add_episode(np.zeros(3), np.zeros(2))
    store.flush()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limits[1] < 2048:
        pytest.skip("this process may not open so many files")
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        files = [stack.enter_context(open(os.devnull)).fileno() for _ in range(1100)]
        link = stack.enter_context(viewer(store.path, pass_fds=range(3, max(files) + 1)))
        with urlopen(link.replace("/?", "/api/episodes?"), timeout=120) as reply:
            assert json.load(reply)["total"] == 1


@pytest.mark.sweep
def test_requests_from_several_threads_while_a_small_ring_is_recorded(tmp_path):
    """An episode's frames and actions all hold its number, which is also in its info."""

    def watch(page):
        while not recorded.is_set():
            page.get("flags")
            page.get("summary", q="end=cut")
            for row in page.get("episodes")["rows"][:2]:  # the next to be evicted
                try:
                    clip, (frames,) = page.clip(row["id"], 0, 12)
                except AssertionError as error:
                    assert "evicted" in str(error)
                    continue
                shown = {*frames.ravel().tolist(), *(int(value) for (value,) in clip["numbers"]["action"]["rows"])}
                assert shown == {dict(row["cells"])["take"]}

    recorded = threading.Event()
    with dr.open(tmp_path / "ring.zarr", "a", capacity=70) as ring, dr.open(ring.path) as reader:
        page = Page(reader)
        with ThreadPoolExecutor(3) as threads:
            watchers = [threads.submit(watch, page) for _ in range(3)]
            try:
                for take in range(40, 140):
                    ring.add_episode(np.full((13, 16, 16), take, np.uint8), np.full(12, take), info={"take": take})
                    ring.flush()
            finally:
                recorded.set()
        for watcher in watchers:
            watcher.result()
