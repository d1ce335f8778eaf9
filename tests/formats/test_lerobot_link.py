"""Writing a link. LeRobot itself reads links in test_lerobot_itself.py."""

import json

import pytest
from editing_model import invoke
from footage import film

import diskreplay as dr

pytest.importorskip("pyarrow")
pytest.importorskip("av")


@pytest.mark.parametrize("codec", ["h264", "raw"])
def test_a_link_has_only_the_metadata_of_an_export(tmp_path, codec):
    path, linked = tmp_path / "a.zarr", tmp_path / "linked"
    with dr.open(path, "a", codecs=codec) as store:
        film(store, 0, 6, (64, 64, 3))
        film(store, 10, 14, (64, 64, 3))
        store.update_attrs({"fps": 30})
        store.tag("v1")
    for more in [], ["--force"]:
        result = invoke("export", path, linked, "--format", "lerobot", "--link", "--at", "v1", "--episode", "1", *more)
        assert result.exit_code == 0, result.output
    dr.export(path, tmp_path / "exported", format="lerobot", episode=1)

    def read(root, name):
        return json.loads((root / f"meta/{name}.json").read_text())

    assert [entry.name for entry in linked.iterdir()] == ["meta"]
    assert read(linked, "stats") == read(tmp_path / "exported", "stats")
    assert read(linked, "info") == read(tmp_path / "exported", "info") | {"storage_format": "diskreplay"}
    link = read(linked, "diskreplay_link")
    assert (link["store"], link["tag"], link["episodes"]) == (str(path), "v1", [1])
    with pytest.raises(dr.InvalidInput, match="only links to a store"):
        dr.import_data(linked, tmp_path / "b.zarr")


def test_other_formats_and_parts_of_episodes_are_refused(store, tmp_path):
    film(store, 0, 6, (64, 64, 3))
    with pytest.raises(dr.InvalidInput, match="--link"):
        dr.export(store, tmp_path / "out", format="lerobot-v2", link=True)
    with pytest.raises(dr.InvalidInput, match="whole episodes"):
        dr.export(store.where(action=[1, 2]), tmp_path / "out", format="lerobot", link=True, fps=30)
    assert not (tmp_path / "out").exists()
