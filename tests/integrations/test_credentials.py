"""No message shows a URL's password, token or query. A new call or command joins by adding a line."""

import pickle
import shlex
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from diskreplay_cli.main import cli
from web_server import serving_folder

import diskreplay as dr
from diskreplay.text import without_credentials

pytest.importorskip("aiohttp")

SECRET = "hunter2"

CALLS = {
    "open": lambda url: dr.open(url),
    "open to append": lambda url: dr.open(url, "a"),
    "open with a capacity": lambda url: dr.open(url, capacity=5),
    "open with a bad option": lambda url: dr.open(url, storage_options={"anon": True}),
    "cache": lambda url: dr.open(url, cache=url),
    "view": lambda url: dr.open(url).expert,
    "sampler": lambda url: dr.Sampler(dr.open(url), 2),
    "sampler of a name": lambda url: dr.Sampler(url, 2),
    "mix of names": lambda url: dr.Mix([(url, 1)]),
    "unknown field": lambda url: dr.open(url).stats("nothing"),
    "edit": lambda url: dr.open(url).delete([0]),
    "describe": lambda url: dr.describe(url),
    "verify": lambda url: dr.verify(url),
    "repair": lambda url: dr.repair(url),
    "import from": lambda url: dr.import_data(url, "out.zarr"),
    "import from several": lambda url: dr.import_data([url, url], "out.zarr"),
    "import to": lambda url: dr.import_data("site/a.zarr", url),
    "export from": lambda url: dr.export(url, "out.npz"),
    "export to": lambda url: dr.export("site/a.zarr", url),
    "convert from": lambda url: dr.convert(url, "out.h5"),
    "convert to": lambda url: dr.convert("site/a.zarr", url),
    "merge from": lambda url: dr.merge([url, "site/a.zarr"], "out.zarr"),
    "merge to": lambda url: dr.merge(["site/a.zarr"], url),
    "resample from": lambda url: dr.resample(url, "out.zarr"),
    "resample to": lambda url: dr.resample("site/a.zarr", url),
    "report from": lambda url: dr.report(url, "out.html"),
    "report to": lambda url: dr.report("site/a.zarr", url),
    "copy from": lambda url: dr.copy(url, "out.zarr"),
    "copy a share from": lambda url: dr.copy(url, "out.zarr", shard=(0, 1)),
    "copy to": lambda url: dr.copy("site/a.zarr", url),
}
COMMANDS = [
    "info URL",
    "info URL --json",
    "info site/a.zarr URL",
    "sample URL --batch-size URL",
    "verify URL",
    "verify URL --repair",
    "compact URL",
    "edit URL --drop reward",
    "view URL --edit",
    "import URL out.zarr",
    "import URL --dry-run",
    "import site/a.zarr URL",
    "export URL out.npz",
    "export site/a.zarr URL",
    "convert URL out.h5",
    "convert site/a.zarr URL",
    "merge URL site/a.zarr -o out.zarr",
    "merge site/a.zarr -o URL",
    "resample URL -o out.zarr",
    "resample site/a.zarr -o URL",
    "report URL -o out.html",
    "report site/a.zarr -o URL",
    "copy URL out.zarr",
    "copy site/a.zarr URL",
    "copy site/a.zarr out.zarr --shard URL",
    "URL",
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with dr.open(folder / "a.zarr", "a") as store:
        store.add_episode(np.zeros((4, 2)), np.zeros(3), truncated=True)
    with serving_folder(folder) as server:
        yield server


@pytest.fixture(params=[None, 403, "drop"], ids=["answers", "refuses", "hangs-up"])
def url(request, site, tmp_path, monkeypatch, caplog):
    """Afterwards, the secret must be in no log record, and in the name or the bytes of no file."""
    monkeypatch.setattr("diskreplay.storage.remote.url_source.FIRST_PAUSE", 0)
    monkeypatch.setenv("DISKREPLAY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    caplog.set_level("DEBUG", "diskreplay")
    Path("site").symlink_to(site.folder)
    site.before = lambda _: request.param
    yield f"{site.url.replace('://', f'://me:{SECRET}@')}/a.zarr?sig={SECRET}"
    assert SECRET not in str([record.getMessage() for record in caplog.get_records("call")])
    for path in Path().rglob("*"):
        assert SECRET not in str(path)
        assert not path.is_file() or SECRET.encode() not in path.read_bytes()


def shown_by(call, url):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            result = call(url)
        except dr.DiskReplayError as error:
            return [repr(error), pickle.dumps(error), traceback.format_exception(error), *map(str, warned)]
    return [repr(result), str(result), *map(str, warned)]


@pytest.mark.parametrize("call", CALLS)
def test_a_call_shows_no_credentials(call, url):
    assert SECRET not in str(shown_by(CALLS[call], url))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("url", [None], indirect=True)
def test_nor_does_it_for_a_url_in_a_path(call, url):
    assert SECRET not in str(shown_by(CALLS[call], Path(url)))


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_shows_no_credentials(line, url):
    result = CliRunner().invoke(cli, shlex.split(line.replace("URL", url)))
    assert isinstance(result.exception, SystemExit | None)
    assert result.output
    assert SECRET not in result.output


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://me:pw@host/a.zarr?sig=x&y=z. Then", "see https://host/a.zarr. Then"),
        ("'https://token@host:8/a?t=1': gone", "'https://host:8/a': gone"),
        ("s3://key:a/b+c@bucket/a.zarr", "s3://bucket/a.zarr"),
        ("https://me:p@s?s#w@host/a", "https://host/a"),
        ("az://container/a.zarr?sv=1&sig=x", "az://container/a.zarr"),
        ("/home/https:/me:pw@host/a?sig=x", "/home/https:/host/a"),
        ("zip://a::https://me:pw@host/a.zip?sig=x", "zip://a::https://host/a.zip"),
        ("https://host/a?next=https://other/&mail=me@host&sig=x", "https://host/a"),
        ("hf://datasets/me/robots@main/a.zarr", None),
        ("http://host:80/me@2/a.zarr", None),
        ("Is it me@host:/data/a.zarr", None),
    ],
)
def test_what_counts_as_credentials(text, shown):
    assert without_credentials(text) == (shown or text)
