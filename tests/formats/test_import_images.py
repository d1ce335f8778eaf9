"""Tables that name image files or hold their bytes."""

import io
import json
import pickle

import h5py
import numpy as np
import pytest
import xxhash
from import_support import imported, notes, refused

import diskreplay as dr
from diskreplay.formats.dtypes import IMPORTED
from diskreplay.formats.ingest.table import token_of
from diskreplay.formats.readers.tfds_features import TfdsFeature, decode

Image = pytest.importorskip("PIL.Image")


def picture(red, format="JPEG", size=(16, 24), mode="RGB"):
    content = io.BytesIO()
    Image.fromarray(np.full((*size, 3), [red, 0, 0], np.uint8)).convert(mode).save(content, format)
    return content.getvalue()


def reds(frames):
    return pytest.approx(np.array(frames)[:, 8, 8, 0].tolist(), abs=4)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def log(folder, written, format="JPEG"):
    suffix = "jpg" if format == "JPEG" else "png"
    for t in range(3):
        write(folder / f"IMG/{t}.{suffix}", picture(100 * t, format))
    return write(folder / "log.csv", "obs,action\n" + "".join(f"{written}{t}.{suffix},{t}\n" for t in range(3)))


@pytest.mark.parametrize("written", ["IMG/", "./IMG/", "", "/home/ana/run/IMG/", "C:\\Users\\Ana Li\\run\\IMG\\"])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_paths_from_any_machine(tmp_path, written, format):
    (found,), _ = imported(log(tmp_path, written, format))
    assert reds(found["observation"]) == [0, 100, 200]


def test_jpeg_files_keep_their_bytes(tmp_path):
    pytest.importorskip("simplejpeg")
    dr.import_data(log(tmp_path / "run", "IMG/").parent, tmp_path / "a.zarr")
    (block,) = dr.open(tmp_path / "a.zarr").blocks(encoded=True)
    assert [bytes(frames[0]) for frames in block.data["observation",].frames[:3]] == [
        picture(100 * t) for t in range(3)
    ]


def test_a_log_that_grows(tmp_path):
    source = log(tmp_path, "IMG/")
    text = source.read_text()
    dr.import_data(write(source, text.removesuffix("IMG/2.jpg,2\n")), tmp_path / "a.zarr")
    for options in ({"dry_run": True}, {}):
        assert dr.import_data(write(source, text), tmp_path / "a.zarr", **options).steps == 3
    store = dr.open(tmp_path / "a.zarr")
    assert (len(store), reds(store.episode(0)["observation"])) == (3, [0, 100, 200])


def twin_logs(folder):
    """Two logs with the same text, whose last images differ."""
    logs = [log(folder / run, "IMG/") for run in ("monday", "tuesday")]
    write(folder / "tuesday/IMG/2.jpg", picture(50))
    return logs


def test_logs_that_differ_only_in_their_images(tmp_path):
    first, second = twin_logs(tmp_path)
    path = tmp_path / "a.zarr"
    assert [dr.import_data(each, path).steps for each in (first, second, first, second)] == [3, 3, 0, 0]
    write(tmp_path / "tuesday/IMG/unnamed.jpg", picture(9))
    assert dr.import_data(second.rename(second.with_name("renamed.csv")), path).repeats == 1
    write(tmp_path / "monday/IMG/0.jpg", picture(250))
    with pytest.raises(dr.InvalidInput, match="no longer starts with"):
        dr.import_data(first, path)
    with dr.open(path) as store:
        assert [reds(store.episode(n)["observation"]) for n in range(2)] == [[0, 100, 200], [0, 100, 50]]
        assert len(store) == 6


def test_identical_logs_of_one_import_are_all_kept_once(tmp_path):
    logs = [*twin_logs(tmp_path), log(tmp_path / "wednesday", "IMG/")]
    assert dr.import_data(logs, tmp_path / "a.zarr").steps == 9
    assert dr.import_data(logs[::-1], tmp_path / "a.zarr").repeats == 3


def test_a_log_whose_images_an_earlier_release_did_not_record_is_not_imported_twice(tmp_path):
    first, second = twin_logs(tmp_path)
    with dr.open(tmp_path / "a.zarr", "a") as store:
        dr.import_data(first, store)
        store.update_attrs({IMPORTED: [token_of(xxhash.xxh3_128_digest(b"." + first.read_bytes()), 1)]})
        assert dr.import_data(first, store).repeats == 1
        assert dr.import_data([first, second], store).steps == 3
        assert dr.import_data([second, first], store).repeats == 2


def test_a_missing_or_unfit_image_is_named(tmp_path):
    source = log(tmp_path, "IMG/")
    (tmp_path / "IMG/2.jpg").unlink()
    write(tmp_path / "2.jpg", picture(0))
    refused(source, "'IMG/2.jpg'", "row 3")
    write(tmp_path / "IMG/2.jpg", picture(0, size=(8, 8)))
    refused(source, "row 3", "(8, 8, 3)")
    write(tmp_path / "IMG/2.jpg", "not a picture")
    refused(source, "row 3", "not a whole image")


def test_nothing_outside_the_folder_is_read(tmp_path):
    outside = write(tmp_path / "private/0.jpg", picture(9))
    (tmp_path / "run").mkdir()
    (tmp_path / "run/link.jpg").symlink_to(outside)
    for name in (outside, "../private/0.jpg", "link.jpg"):
        refused(write(tmp_path / "run/log.csv", f"obs,action\n{name},0\n"), "is not in")


def test_udacitys_log(tmp_path):
    lines = []
    for t in range(3):
        names = [write(tmp_path / f"IMG/{side}_{t}.jpg", picture(100 * t)).name for side in ("center", "left")]
        lines.append(", ".join([*(f"C:\\sim\\IMG\\{name}" for name in names), "0", "0", f"{t}.5"]))
    source = write(tmp_path / "driving_log.csv", "\n".join(lines))
    refused(source, "--no-header")
    (found,), report = imported(source, header=False, mapping={"observation": "0", "action": ["2", "3"]})
    assert reds(found["observation"]) == [0, 100, 200]
    assert "--map observation/1=1" in notes(report)
    mapping = {"observation": "0", "observation/1": "1", "action": ["2", "3"]}
    (found,), _ = imported(source, header=False, mapping=mapping)
    assert reds(found["observation"]["1"]) == reds(found["observation"]["0"]).expected


@pytest.mark.parametrize("has_catalogs", [True, False])
def test_a_donkey_car_tub(tmp_path, has_catalogs):
    tub = tmp_path / "tub"
    records = []
    for t in range(5):
        image = write(tub / ("images" if has_catalogs else "") / f"{t}_cam_image_array_.jpg", picture(50 * t))
        records.append({"cam/image_array": image.name, "user/angle": t / 2, "user/throttle": 1.0, "user/mode": "user"})
    if has_catalogs:
        write(tub / "catalog_0.catalog", "\n".join(map(json.dumps, records[:4])))
        write(tub / "catalog_1.catalog", json.dumps(records[4]))
        listed = {"paths": ["catalog_0.catalog", "catalog_1.catalog"], "deleted_indexes": [2]}
        write(tub / "manifest.json", "\n".join(map(json.dumps, [[], [], {}, {}, listed])))
    else:
        write(tub / "meta.json", "{}")
        for t in (0, 1, 3, 4):
            write(tub / f"record_{t}.json", json.dumps(records[t]))
    found, _ = imported(tub)
    assert [reds(each["observation"]) for each in found] == [[0, 50], [150, 200]]
    assert found[1]["action"] == [[1.5, 1], [2, 1]]


@pytest.mark.parametrize("storage", ["padded", "fixed", "vlen", "aloha"])
@pytest.mark.parametrize("channels", [None, "rgb", "bgr"])
def test_jpeg_in_hdf5(tmp_path, storage, channels):
    content = picture(200)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["observations/qpos"] = file["action"] = np.ones((2, 3))
        name = "observations/images/cam"
        if storage == "fixed":
            file[name] = np.array([content] * 2)
        elif storage == "vlen":
            dataset = file.create_dataset(name, (2,), h5py.vlen_dtype("u1"))
            dataset[0] = dataset[1] = np.frombuffer(content, "u1")
        else:
            file[name] = np.tile(np.frombuffer(content + bytes(9), "u1"), (2, 1))
        file.attrs["compress"] = storage == "aloha"
    (found,), report = imported(tmp_path / "a.h5", channels=channels)
    is_bgr = channels == "bgr" or (storage == "aloha" and not channels)
    assert found["observation"]["images"]["cam"][1][8][8] == pytest.approx(
        [0, 0, 200] if is_bgr else [200, 0, 0], abs=3
    )
    assert (f"pass --channels {'rgb' if is_bgr else 'bgr'}" in notes(report)) == (channels is None)


def test_jpeg_in_a_pickle(tmp_path):
    files = [picture(0), picture(200)]
    for rows in (files, [np.frombuffer(file, "u1") for file in files]):
        source = write(tmp_path / "a.pkl", pickle.dumps({"obs": rows, "act": [0, 1]}))
        assert reds(imported(source, allow_pickle=True)[0][0]["observation"]) == [0, 200]


def test_channels_are_for_encoded_images(tmp_path):
    refused(write(tmp_path / "a.csv", "obs,act\n1,2\n"), "no encoded images", channels="bgr")


def test_tensorflow_datasets_converts_to_the_features_channels():
    files = [picture(200, "PNG", mode=mode) for mode in ("L", "RGBA", "RGB")]
    pixels = decode("image", TfdsFeature("image", "uint8", (16, 24, 3)), files)[:]
    assert pixels[:, 0, 0].tolist() == [[60, 60, 60], [200, 0, 0], [200, 0, 0]]
