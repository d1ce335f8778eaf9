"""Every way that data leaves a store: it takes nothing that was hidden, and passes no damage off as sound.

A marker is put where it must not be seen, and sought in every byte of the output. A new call joins with a line in
`WAYS`, a new edit with one in `EDITS`, and a new export format by being in `FORMATS`.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import diskreplay as dr
from diskreplay.formats.export import FORMATS, FORMATS_WITH_VIDEO
from diskreplay.progress import silent
from diskreplay.storage.codecs.video import _images_coded_in
from diskreplay.storage.kinds import is_store
from diskreplay.store.write import hardlink

for module in ("av", "pyarrow", "PIL"):
    pytest.importorskip(module)

import av  # noqa: E402
from unpacking import everything_in  # noqa: E402

STEPS = 12
NUMBER = 7_654_321.0
TEXT = "confidential"
GREY = 200
IMAGE = (32, 32, 3)
MARKERS = {
    "number": [np.float32(NUMBER).tobytes(), np.float64(NUMBER).tobytes(), b"7654321", b"7,654,321"],
    "text": [TEXT.encode(), TEXT.encode("utf-32-le")],
    "image": [bytes([GREY]) * 1024],
}
FIELDS = "state", "camera", "action", "reward", "cost", "subtask"


def add(store, marked=(), steps=slice(None), expert=True, label="plain"):
    """Add an episode with a marker in these steps of the `marked` fields, and beside its last step if that has one."""
    rows = {
        "state": np.arange(STEPS + 1, dtype=np.float32)[:, None] + [0, 1],
        "camera": np.full((STEPS + 1, *IMAGE), 40, np.uint8),
        "action": np.ones((STEPS, 2), np.float32),
        "reward": np.ones(STEPS, np.float32),
        "cost": np.ones(STEPS),
        "subtask": np.full(STEPS, "reach", object),
    }
    for name in marked:
        rows[name][steps] = {"camera": GREY, "subtask": TEXT}.get(name, NUMBER)
    observation = {name: rows.pop(name) for name in ("state", "camera")}
    rows["subtask"] = rows["subtask"].tolist()
    return store.add_episode(observation, **rows, truncated=True, expert=expert, info={"operator": label})


def markers_in(path):
    contents = list(everything_in(path))
    return {kind for kind, forms in MARKERS.items() if any(form in content for form in forms for content in contents)}


# The ways out. Each takes a store, the path to write, and a `progress` callback.


def copy(store, out, progress):
    """It sends files as they are, so it may refuse. Its advice must then lead to a copy."""
    store.flush()
    try:
        dr.copy(store.path, out, progress=progress)
    except dr.InvalidInput as error:
        assert "compact" in str(error) and not out.exists()
        store.close()
        with dr.open(store.path, "a") as again:
            again.compact()
        dr.copy(store.path, out, progress=progress)


def linked(way):
    """A merge links only large stores, unless it is told otherwise."""

    def run(store, out, progress):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hardlink, "LEAST_BYTES", 0)
            way(store, out, progress)

    return run


def merge(store, out, progress):
    dr.merge([store], out, progress=progress)


def merge_expert(store, out, progress):
    dr.merge([store.expert], out, progress=progress)


def merge_chosen(store, out, progress):
    dr.merge([store.select(store.episodes["expert"])], out, progress=progress)


def export(store, out, progress, format):
    fps = 30 if format in FORMATS_WITH_VIDEO else None
    dr.export(store, out, format=format, episode=-1 if format == "mp4" else None, fps=fps, progress=progress)


def ray_dataset(store, out, progress):
    """Run the dataset's read tasks here, which needs no cluster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
        pytest.importorskip("ray.data")
    from diskreplay.integrations.ray.datasource import _StoreDatasource

    tables = [table for task in _StoreDatasource(store, None).get_read_tasks(2) for table in task()]
    buffers = [
        buffer for table in tables for column in table.columns for part in column.chunks for buffer in part.buffers()
    ]
    out.write_bytes(b"".join(buffer.to_pybytes() for buffer in buffers if buffer))


class Way(NamedTuple):
    run: Callable
    out: str = "out.zarr"
    carries: frozenset = frozenset(MARKERS)
    takes_online: bool = True
    reports_progress: bool = True


WAYS = {
    "copy": Way(copy, reports_progress=False),
    "merge": Way(merge),
    "merge, linked": Way(linked(merge)),
    "merge of a segment": Way(merge_expert, takes_online=False),
    "merge of a segment, linked": Way(linked(merge_expert), takes_online=False),
    "merge of chosen episodes": Way(linked(merge_chosen), takes_online=False),
    "convert": Way(lambda store, out, progress: dr.convert(store, out, progress=progress)),
    "convert, linked": Way(linked(lambda store, out, progress: dr.convert(store, out, progress=progress))),
    "convert to HDF5": Way(lambda store, out, progress: dr.convert(store, out, progress=progress), "out.h5"),
    "convert to zstd": Way(lambda store, out, progress: dr.convert(store, out, codecs="zstd", progress=progress)),
    "resample": Way(lambda store, out, progress: dr.resample(store, out, progress=progress)),
    "resample a segment": Way(
        lambda store, out, progress: dr.resample(store, out, where={"expert": True}, progress=progress),
        takes_online=False,
    ),
    **{f"export {format}": Way(partial(export, format=format), "out-v0") for format in FORMATS if format != "mp4"},
    "export mp4": Way(partial(export, format="mp4"), "out.mp4", frozenset({"image"})),
    "report": Way(lambda store, out, progress: dr.report(store, out), "out.html", reports_progress=False),
    "Ray dataset": Way(ray_dataset, "out.arrow", reports_progress=False),
}


def each_way(keep=lambda way: True):
    return pytest.mark.parametrize("way", [pytest.param(way, id=name) for name, way in WAYS.items() if keep(way)])


def leave(way, store, progress=silent):
    out = store.path.parent / way.out
    way.run(store, out, progress)
    return out


# The edits. Each has the arguments for `add` that put a marker into the last episode, and a call that hides it.


def derive_all(store):
    store.derive("reward", lambda batch: np.ones(len(batch["id"]), np.float32), ["id"])
    store.derive("subtask", lambda batch: ["grasp"] * len(batch["id"]), ["id"])


def last_ids(store):
    return np.concatenate([batch["id"] for batch in dr.Sampler(store.select([-1]), 99, select=dr.Epochs())])


def update_all(store):
    store.update(last_ids(store), cost=np.zeros(STEPS), subtask=["grasp"] * STEPS)


def update_twice(store):
    store.update(last_ids(store), cost=np.full(STEPS, NUMBER), subtask=[TEXT] * STEPS)
    store.flush()
    update_all(store)


def label_twice(store):
    store.set_info([-1], operator=TEXT, note=TEXT)
    store.set_info([-1], operator="someone", note=None)


def label_and_delete(store):
    store.set_info([-1], note=TEXT)
    store.delete([-1])


EDITS = {
    "deleted": ({"marked": FIELDS, "label": TEXT}, label_and_delete),
    "head trimmed": ({"marked": FIELDS, "steps": slice(3)}, lambda store: store.trim(-1, 3)),
    # The observation after the last step that stays is the episode's final one.
    "tail trimmed": ({"marked": FIELDS, "steps": slice(9, None)}, lambda store: store.trim(-1, 0, 8)),
    "dropped": ({"marked": ["state", "cost", "subtask"]}, lambda s: s.drop("observation/state", "cost", "subtask")),
    "derived anew": ({"marked": ["reward", "subtask"]}, derive_all),
    "updated": ({"marked": ["cost", "subtask"]}, update_all),
    "updated twice": ({}, update_twice),
    "unlabelled": ({"label": TEXT}, lambda store: store.set_info([-1], operator=None)),
    "relabelled": ({"label": TEXT}, label_twice),
}


@pytest.fixture
def source(store):
    add(store)
    add(store, expert=False)
    return store


@each_way()
def test_a_marker_that_is_not_hidden_is_found(source, way):
    """Without this, the other tests could pass by not understanding a format."""
    add(source, FIELDS, label=TEXT)
    assert markers_in(leave(way, source)) == way.carries


def test_the_linked_ways_do_link(source, tmp_path):
    source.flush()
    with dr.open(tmp_path / "out.zarr", "a") as out:
        linked(lambda *_: out.add_by_linking(source))(source, out, silent)
        assert len(out) == len(source)


@each_way()
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("compacted", [False, pytest.param(True, marks=pytest.mark.sweep)], ids=["edited", "compacted"])
def test_what_an_edit_has_hidden_stays_behind(source, way, edit, compacted):
    marks, hide = EDITS[edit]
    add(source, **marks)
    hide(source)
    if compacted:
        source.compact()
    assert not markers_in(leave(way, source))


@pytest.mark.parametrize("edit", EDITS)
def test_what_an_edit_has_hidden_is_gone_from_a_compacted_store_and_from_links_to_it(source, edit):
    marks, hide = EDITS[edit]
    add(source, **marks)
    hide(source)
    source.compact()
    assert not markers_in(source.path)
    assert not markers_in(leave(WAYS["merge, linked"], source))


@pytest.mark.parametrize("edit", EDITS)
def test_what_only_a_tag_holds_is_copied_only_on_request_and_goes_with_the_tag(source, edit, tmp_path):
    marks, hide = EDITS[edit]
    source.tag("before")
    add(source, **marks)
    source.tag("marked")
    hide(source)
    source.tag("hidden")
    assert {"marked", "hidden"} & set(source.compact()) or not markers_in(source.path) - {"text"}
    with pytest.raises(dr.InvalidInput, match=r"under the tags .*'hidden'"):
        dr.copy(source.path, tmp_path / "public")
    dr.copy(source.path, tmp_path / "backup", with_hidden=True)
    assert dr.open(tmp_path / "backup").tags == source.tags
    assert not markers_in(leave(WAYS["merge, linked"], source))

    source.untag("hidden")
    if marks:
        with pytest.raises(dr.InvalidInput, match="'marked'"):
            dr.copy(source.path, tmp_path / "public")
    source.untag("marked")
    source.compact()
    assert not markers_in(source.path)
    assert dr.verify(source.path)
    assert dr.open(source.path, at="before").num_episodes == 2


@each_way(lambda way: way.run is not copy)
def test_a_tag_gives_nothing_that_came_after_it(source, way):
    source.tag("before")
    add(source, FIELDS, label=TEXT)
    source.derive("cost", lambda batch: np.full(len(batch["id"]), NUMBER), ["id"])
    with dr.open(source.path, at="before") as tagged:
        assert not markers_in(leave(way, tagged))


def revert(store):
    store.tag("before")
    add(store, FIELDS, label=TEXT)
    store.revert("before")


def undo_labels(store):
    store.set_info([0], note=TEXT)
    store.set_info([0], checked=True)
    store.undo()
    store.undo()


def undo_import(store):
    with dr.open(store.path.with_name("other.zarr"), "a") as other:
        add(other, FIELDS, label=TEXT)
    dr.import_data(other.path, store)
    store.undo()


def derive_twice(store):
    store.derive("score", lambda batch: np.full(len(batch["id"]), NUMBER), ["id"])
    store.derive("score", lambda batch: np.zeros(len(batch["id"])), ["id"])


@pytest.mark.parametrize("way", ["copy", "merge, linked"])
@pytest.mark.parametrize("edit", [revert, undo_labels, undo_import, derive_twice])
def test_what_only_the_history_holds_stays_behind(source, way, edit):
    edit(source)
    assert markers_in(source.path)
    assert not markers_in(leave(WAYS[way], source))
    source.close()
    with dr.open(source.path, "a") as again:
        again.compact()
    assert not markers_in(source.path)


@pytest.mark.parametrize("take_back", [dr.Store.undo, lambda store: store.revert("before")], ids=["undo", "revert"])
def test_the_history_forgets_the_name_of_an_import_that_is_taken_back(source, tmp_path, take_back):
    for name in "kept", TEXT:
        with dr.open(tmp_path / f"{name}.zarr", "a") as other:
            add(other, label=name[:4])
    dr.import_data(tmp_path / "kept.zarr", source)
    source.tag("before")
    dr.import_data(tmp_path / f"{TEXT}.zarr", source)
    take_back(source)
    source.compact()
    assert not markers_in(source.path)
    assert source.history()[0]["details"]["sources"] == ["kept.zarr"]


def test_the_history_of_an_output_forgets_a_label_that_is_removed(source, tmp_path):
    add(source, label=TEXT)
    dr.resample(source, tmp_path / "out.zarr", where={"operator": TEXT})
    with dr.open(tmp_path / "out.zarr", "a") as out:
        assert out.history()[0]["details"]["options"]["where"] == {"operator": TEXT}
        out.set_info([0], operator=None)
        out.compact()
    assert not markers_in(out.path)


def test_a_copy_has_no_rows_from_between_a_tag_and_the_rest_of_a_ring(tmp_path):
    with dr.open(tmp_path / "ring", "a", capacity=STEPS, compress=True) as ring:
        for marked in (), FIELDS, (), ():
            add(ring, marked, expert=False)
            ring.flush()
            if not ring.tags:
                ring.tag("first")
    dr.copy(ring.path, tmp_path / "out.zarr")
    assert not markers_in(tmp_path / "out.zarr")
    assert dr.verify(tmp_path / "out.zarr")


# Video, in which a frame is stored as its difference from others.

ENCODERS = {"h264": ("libx264", {"bf": "0"}), "av1": ("libsvtav1", {"preset": "8", "svtav1-params": "lp=1"})}
VIDEO_WAYS = "copy", "merge, linked", "convert", "resample", "export lerobot-v2", "export mp4", "repair"
VIDEO_CUTS = {
    "head trimmed": (range(16, 19), lambda store: store.trim(1, 3)),
    "tail trimmed": (range(27, 32), lambda store: store.trim(1, 0, 10)),
    "the episode before deleted": (range(16), lambda store: store.delete([0])),
}
"""The frames that an edit hides, of one video with two episodes of 16 frames."""


def filmed(store, codec, experts=(True, True)):
    """Add two episodes that share one key frame. Return the video's packets."""
    name, options = ENCODERS[codec]
    encoder = av.CodecContext.create(name, "w")
    encoder.width = encoder.height = 64
    encoder.pix_fmt = "yuv420p"
    encoder.time_base = Fraction(1, 30)
    encoder.options = {"g": "32", "sc_threshold": "0", **options}
    random = np.random.default_rng(0)
    scene = random.integers(200, size=(64, 64, 3), dtype=np.uint8)
    packets = []
    for number in range(32):
        image = scene.copy()
        image[16:48, 16:48] = random.integers(255, size=(32, 32, 3))
        frame = av.VideoFrame.from_ndarray(image, "rgb24")
        frame.pts = number
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    video = dr.Encoded.from_video(codec, packets, [packet.is_keyframe for packet in packets], scene.shape)
    assert len(video.frames[-1]) == 32
    for rows, expert in zip([video[:16], video[16:]], experts, strict=True):
        store.add_episode({"camera": rows}, np.ones((15, 2), np.float32), truncated=True, expert=expert)
    return list(map(bytes, packets))


def revealing(packets, codec, hidden):
    """Bytes from within the packets that code hidden frames. AV1 sends some early, in packets that are the larger."""
    if codec == "av1" and hidden.stop == len(packets):
        early = next(n for n in reversed(range(hidden.start)) if _images_coded_in(packets[n]) > 1 and n % 8 == 1)
        hidden = [early, *hidden]
    marks = [packets[number][-60:-20] for number in hidden if len(packets[number]) > 100]
    assert marks
    return marks


def holds_any(path, marks):
    return any(mark in content for content in everything_in(path) for mark in marks)


@pytest.mark.parametrize(
    "way", ["compact", "merge", "export lerobot", *(pytest.param(way, marks=pytest.mark.sweep) for way in VIDEO_WAYS)]
)
@pytest.mark.parametrize("cut", VIDEO_CUTS)
@pytest.mark.parametrize("codec", ENCODERS)
def test_video_that_is_cut_between_key_frames_loses_the_hidden_frames_and_keeps_its_pixels(store, codec, cut, way):
    hidden, hide = VIDEO_CUTS[cut]
    marks = revealing(filmed(store, codec), codec, hidden)
    hide(store)
    store.flush()
    assert holds_any(store.path, marks)
    shown = store.episode(-1)["observation"]["camera"]

    out = store.path
    if way == "compact":
        store.compact()
    elif way == "repair":
        store.add_episode({"camera": shown[:2]}, np.ones((1, 2), np.float32), truncated=True)
        store.close()
        (chunk,) = max(out.glob("parts/*/action"), key=lambda array: int(array.parent.name)).glob("c.*")
        with chunk.open("r+b") as file:
            file.write(b"damage")
        dr.repair(out)
    else:
        out = leave(WAYS[way], store)
    assert not holds_any(out, marks)

    if way == "export mp4":
        return
    if not is_store(out):
        assert list(out.rglob("*.mp4"))
        dr.import_data(out, out := out.with_name("again.zarr"))
    assert dr.verify(out)
    with dr.open(out) as again:
        found = again.episode(-1)["observation"]["camera"]
    assert len(shown) - len(found) == way.startswith("export")  # LeRobot has no final observation
    np.testing.assert_array_equal(found, shown[: len(found)])


@pytest.mark.parametrize("codec", ENCODERS)
def test_a_deleted_episode_leaves_no_frames_with_its_neighbour_in_another_part(store, codec):
    marks = revealing(filmed(store, codec, experts=(False, True)), codec, range(16))
    shown = store.episode(-1)["observation"]["camera"]
    store.delete(store.online)
    store.compact()
    assert not holds_any(store.path, marks)
    np.testing.assert_array_equal(store.episode(0)["observation"]["camera"], shown)


@pytest.mark.parametrize("codec", ENCODERS)
def test_a_cut_is_mended_across_blocks_and_runs(store, codec, monkeypatch):
    packets = filmed(store, codec)
    store.trim(1, 3, 10)
    shown = store.episode(1)["observation"]["camera"]
    blocks = list(store.select([1]).blocks(max_bytes=1, encoded=True, check=False))
    assert len(blocks) == 7
    assert not {frame for block in blocks for row in block.data["observation", "camera"].frames for frame in row} & {
        *packets
    }
    monkeypatch.setattr("diskreplay.store.edit.packing.COMMIT_STEPS", 2)
    store.compact()
    assert not holds_any(store.path, revealing(packets, codec, range(16, 19)))
    assert dr.verify(store.path)
    np.testing.assert_array_equal(store.episode(1)["observation"]["camera"], shown)


def test_video_that_is_not_cut_keeps_every_packet(store):
    packets = filmed(store, "h264")
    with dr.open(leave(WAYS["merge"], store)) as merged:
        rows = [row for block in merged.blocks(encoded=True) for row in block.data["observation", "camera"].frames]
    assert [row[-1] for row in rows] == packets


@each_way()
def test_what_another_handle_has_deleted_stays_behind(source, way):
    add(source, FIELDS, label=TEXT)
    add(source)
    source.flush()
    with dr.open(source.path) as reader:
        assert reader.num_episodes == 4
        source.delete([2])
        source.close()
        assert not markers_in(leave(way, reader))


@each_way(lambda way: not way.takes_online)
def test_episodes_that_were_not_chosen_stay_behind(source, way):
    add(source, FIELDS, expert=False, label=TEXT)
    source.set_info([-1], note=TEXT)
    source.set_info(slice(None), checked=True)
    assert not markers_in(leave(way, source))


DAMAGE = {
    "observation.state": (8 * 5, np.float64(NUMBER).tobytes()),
    "observation.camera": (int(np.prod(IMAGE)) * 2, bytes([GREY]) * int(np.prod(IMAGE))),
    "action": (4 * 5, np.float32(NUMBER).tobytes()),
    "cost": (8 * 5, np.float64(NUMBER).tobytes()),
    "_info": (len('{"operator":"'), TEXT.encode()),
}
"""For an array, where to overwrite its first chunk and with what."""


@each_way()
@pytest.mark.parametrize("array", DAMAGE)
def test_a_damaged_row_never_arrives_as_a_sound_one(store, way, array):
    add(store, label="x" * len(TEXT))
    store.close()
    (chunk,) = store.path.glob(f"parts/*/{array}/c.*")
    offset, marker = DAMAGE[array]
    with chunk.open("r+b") as file:
        os.pwrite(file.fileno(), marker, offset)
    assert not dr.verify(store.path)

    out = store.path.parent / way.out
    with dr.open(store.path) as damaged:
        try:
            leave(way, damaged)
        except dr.CorruptStore:
            assert not out.exists()
            return
    still_shows_damage = is_store(out) and not dr.verify(out)
    assert still_shows_damage or not markers_in(out)


@each_way(lambda way: way.reports_progress)
@pytest.mark.parametrize("edit", ["derive", "drop"])
def test_an_edit_on_the_way_is_no_part_of_the_output(source, way, edit, monkeypatch):
    for module in "formats.writers.job", "formats.writers.frames", "tools.merge", "tools.resample.resampling":
        monkeypatch.setattr(f"diskreplay.{module}.BLOCK_BYTES", 20_000)
    for _ in range(3):
        add(source)
    edits = {
        "derive": lambda: source.derive("cost", lambda batch: np.full(len(batch["id"]), NUMBER), ["id"]),
        "drop": lambda: source.drop("cost"),
    }
    pending = [edits[edit]]

    def progress(done, total):
        while pending:
            pending.pop()()

    out = source.path.parent / way.out
    with suppress(dr.StorageError):  # it may give up, and then writes nothing
        leave(way, source, progress)
    assert not pending
    assert not (out.exists() and markers_in(out))


@each_way(lambda way: "text" in way.carries and way.out != "out.html")
def test_text_keeps_its_trailing_nuls_or_is_refused(store, way):
    text = TEXT + "\0\0"
    observation = {"state": np.zeros((3, 2)), "camera": np.zeros((3, *IMAGE), np.uint8)}
    store.add_episode(
        observation, np.zeros(2), truncated=True, expert=True, info={"operator": text}, subtask=[text, ""]
    )
    try:
        out = leave(way, store)
    except dr.InvalidInput as error:
        assert "subtask has a text that ends in a NUL" in str(error) and not (store.path.parent / way.out).exists()
        return
    if way.out == "out.arrow":
        assert text.encode() in out.read_bytes()
        return
    if not is_store(out):
        dr.import_data(out, out := out.with_name("again.zarr"))
    with dr.open(out) as again:
        assert again.episode(0)["subtask"].tolist() == [text, ""]
        assert again.episode_info(0)["operator"] == text


def test_only_a_copy_that_is_asked_to_takes_what_is_hidden(source, tmp_path):
    add(source, FIELDS, label=TEXT)
    label_and_delete(source)
    source.flush()
    dr.copy(source.path, tmp_path / "backup.zarr", with_hidden=True)
    assert markers_in(tmp_path / "backup.zarr") == set(MARKERS)


def test_a_run_that_is_longer_than_a_block_is_checked_before_any_of_it_is_given(store):
    add(store, ["camera"], slice(5, 6))
    store.close()
    with dr.open(store.path) as sound:
        blocks = list(sound.blocks(max_bytes=20_000))
    assert list(map(len, blocks)) == [5, 5, 2] and (blocks[1].data["observation", "camera"][0] == GREY).all()
    (chunk,) = store.path.glob("parts/*/cost/c.*")
    with chunk.open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", 8 * (STEPS - 1))
    with dr.open(store.path) as damaged, pytest.raises(dr.CorruptStore):
        next(damaged.blocks(max_bytes=20_000))
