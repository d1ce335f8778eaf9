"""Every service with its client's own defaults, moved to loopback by environment variables alone.

Clients read those as they are imported, so each program runs in a process of its own. A new service adds a fixture, and
its name to `SERVICES`.
"""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack
from typing import NamedTuple

import cloud_servers
import numpy as np
import pytest
import s3_server
from web_server import serving_folder

import diskreplay as dr

pytest.importorskip("aiohttp")

SERVICES = ["web", "s3", "gcs", "hub_dataset", "hub_model", "hub_bucket"]
PRELUDE = """
import multiprocessing, os, resource, shutil, sys

def stay_on_loopback(event, arguments):
    host = {"socket.getaddrinfo": lambda: arguments[0], "socket.connect": lambda: arguments[1][0]}.get(event)
    if host and host() not in ("127.0.0.1", b"127.0.0.1"):
        print("stopped before reaching for", host(), flush=True)
        os._exit(3)

sys.addaudithook(stay_on_loopback)

import numpy as np
import diskreplay as dr

def same_batches(remote, local, count=2, size=8):
    samplers = [dr.Sampler(store, size, seed=0) for store in (remote, local)]
    for _ in range(count):
        np.testing.assert_equal(*(sampler.sample() for sampler in samplers))

def record(path):
    with dr.open(path, "a") as store:
        store.add_episode(np.random.randint(0, 255, (21, 8, 8), np.uint8), np.arange(20), truncated=True)
"""


class Service(NamedTuple):
    url: str
    variables: dict
    folder: object = None
    """Where the files go, if `copy` is not to send them there."""


@pytest.fixture
def serve(tmp_path):
    (tmp_path / "files").mkdir()
    with ExitStack() as stack:

        def start(before=None):
            server = stack.enter_context(serving_folder(tmp_path / "files"))
            server.before = before
            return server

        yield start


@pytest.fixture
def run(serve, tmp_path):
    """Run a program with none of this machine's settings. What a client would ask elsewhere, it asks on loopback."""
    metadata = serve(cloud_servers.metadata)
    nowhere = serve(lambda request: 403)
    prefixes = "AWS_", "FSSPEC_", "HF_", "HUGGING", "GOOGLE_", "GCE_", "GCSFS_", "CLOUDSDK_", "NO_GCE", "DISKREPLAY_"
    own = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(prefixes) and not name.lower().endswith("_proxy")
    }
    own |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], metadata.url.removeprefix("http://"))
    own |= dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy", "HF_ENDPOINT"], nowhere.url)
    own |= dict.fromkeys(["HOME", "HF_HOME", "DISKREPLAY_CACHE"], str(tmp_path / "home"))
    own |= {"AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url, "no_proxy": "127.0.0.1"}

    def run_program(program, service):
        command = [sys.executable, "-c", f"{PRELUDE}\nURL = {service.url!r}\n{textwrap.dedent(program)}"]
        done = subprocess.run(command, env=own | service.variables, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Unclosed" not in done.stderr

    return run_program


@pytest.fixture
def web(serve):
    server = serve()
    return Service(server.url, {}, server.folder)


@pytest.fixture
def s3():
    with s3_server.serving() as server:
        server.fs.mkdir("s3://defaults")
        yield Service("s3://defaults", {"AWS_ENDPOINT_URL": server.endpoint})
        server.fs.rm("s3://defaults", recursive=True)


@pytest.fixture
def gcs(serve):
    pytest.importorskip("gcsfs")
    return Service("gs://bucket", {"STORAGE_EMULATOR_HOST": serve(cloud_servers.gcs).url})


@pytest.fixture
def hub(serve, tmp_path):
    """The token is a saved login."""
    pytest.importorskip("huggingface_hub")
    cloud_servers.replace_file(tmp_path / "home/token", cloud_servers.TOKEN.encode())
    return serve(cloud_servers.Hub(serve()))


@pytest.fixture
def hub_dataset(hub):
    return Service("hf://datasets/me/robots", {"HF_ENDPOINT": hub.url})


@pytest.fixture
def hub_model(hub):
    hub.before.prefix = "/me/robots/resolve/v1/"
    return Service("hf://models/me/robots@v1", {"HF_ENDPOINT": hub.url})


@pytest.fixture
def hub_bucket(hub):
    hub.before.prefix = "/buckets/me/robots/resolve/"
    return Service("hf://buckets/me/robots", {"HF_ENDPOINT": hub.url}, hub.folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVICES)
def test_a_store_goes_up_is_sampled_in_a_forked_worker_and_comes_back(name, request, run):
    service = request.getfixturevalue(name)
    program = f"""
        record("a.zarr")
        dr.copy("a.zarr", "{service.folder or service.url}/a.zarr")
        remote = dr.open(f"{{URL}}/a.zarr", cache_size=0)
        same_batches(remote, dr.open("a.zarr"))

        worker = multiprocessing.get_context("fork").Process(target=same_batches, args=(remote, dr.open("a.zarr")))
        worker.start()
        worker.join()
        assert worker.exitcode == 0

        with dr.open("a.zarr", "a") as store:
            store.delete([0])
            store.compact()
        for _ in range(2):
            record("a.zarr")
            dr.copy("a.zarr", "{service.folder or service.url}/a.zarr")
            remote.refresh()
            same_batches(remote, dr.open("a.zarr"))
        assert dr.copy(f"{{URL}}/a.zarr", "back.zarr").steps == 40
        assert dr.verify("back.zarr")
    """
    run(program, service)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.zarr", "a.h5"])
def test_the_hub_gets_one_commit_for_a_copy_and_resolves_a_file_once(hub, hub_dataset, run, name):
    program = f"""
        with dr.open("{name}", "a") as store:
            store.add_episode(np.random.randint(0, 255, (401, 80, 80), np.uint8), np.arange(400), truncated=True)
        for _ in range(2):
            dr.copy("{name}", f"{{URL}}/{name}")
        remote = dr.open(f"{{URL}}/{name}", cache_size=0)
        same_batches(remote, dr.open("{name}"), count=6, size=32)
    """
    run(program, hub_dataset)
    assert hub.before.commits == 1
    assert len(hub.before.cdn.log) > 100
    assert len(hub.chunk_requests("observation")) <= 1
    assert len([request for request in hub.log if "/resolve/" in request.path]) < 30


def test_large_files_go_to_the_hub_ahead_of_their_commit(hub, hub_dataset, run):
    """By Git LFS. The client's default for them is Xet, for which there is no server here."""
    hub.before.large_files = {}
    program = """
        from diskreplay.integrations.remote import hub_repository

        hub_repository._BYTES_AT_ONCE = 1000
        record("a.zarr")
        dr.copy("a.zarr", f"{URL}/a.zarr")
        assert dr.verify(f"{URL}/a.zarr")
    """
    run(program, hub_dataset._replace(variables={**hub_dataset.variables, "HF_HUB_DISABLE_XET": "1"}))
    assert hub.before.large_files
    assert hub.before.commits == 1
    assert len([request for request in hub.log if "/preupload/" in request.path]) > 1


def test_the_hub_s_links_and_tokens_may_expire(hub, hub_dataset, run, tmp_path):
    def expire_all(request):
        if request.name.endswith("expire/zarr.json"):
            service.links.clear()
            service.token = "renewed"
            (tmp_path / "home/token").write_text("renewed")
            return 404
        return service(request)

    service, hub.before = hub.before, expire_all
    program = """
        record("files/a.zarr")
        remote = dr.open(f"{URL}/a.zarr", cache_size=0)
        unread = dr.open(f"{URL}/a.zarr", cache_size=0)
        same_batches(remote, dr.open("files/a.zarr"))
        try:
            dr.open(f"{URL}/expire")
        except dr.NotFound:
            pass
        for store in remote, unread:
            same_batches(store, dr.open("files/a.zarr"), count=9)
    """
    run(program, hub_dataset)
    assert hub.chunk_requests("observation")[-1].headers["Authorization"] == "Bearer renewed"


def test_a_copy_to_the_hub_that_cannot_go_through_commits_nothing(hub, hub_dataset, run):
    def commit_meanwhile(request):
        service.commits += "/preupload/" in request.name
        return service(request)

    service, hub.before = hub.before, commit_meanwhile
    program = """
        from diskreplay.integrations.remote import hub_repository

        def refusal(url):
            try:
                dr.copy("a.zarr", url)
            except dr.DiskReplayError as error:
                return str(error)

        record("a.zarr")
        assert "Create it on the Hub first" in refusal("hf://datasets/me/none/a.zarr")
        assert "names no repository" in refusal("hf://datasets/me")
        assert "A commit has happened since" in refusal(f"{URL}/a.zarr")
        hub_repository.MOST_FILES_IN_FOLDER = 1
        assert "a folder on the Hub holds" in refusal(f"{URL}/a.zarr")
    """
    run(program, hub_dataset)
    assert not list(hub.folder.iterdir())


def test_redirects_keep_their_spelling_and_credentials_stay_with_their_host(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with dr.open(tmp_path / "files/a.zarr", "a") as store:
        store.add_episode(np.arange(4), np.arange(3), truncated=True)
    signed = "type=application%2Foctet-stream&Signature=a%7Eb"

    def redirect(request, location):
        return request.answer(307, headers={"Location": f"{location}?{signed}"})

    def move(request):
        if "Authorization" not in request.headers:
            return 401
        if not request.name.startswith("/moved"):
            return redirect(request, f"{front.url}/moved{request.name}")
        return redirect(request, middle.url + request.name.removeprefix("/moved"))

    last = serve()
    middle = serve(lambda request: redirect(request, last.url + request.name))
    front = serve(move)
    remote = dr.open(f"{front.url.replace('://', '://me:pass@')}/a.zarr", cache_size=0)
    assert remote.episode(0)["action"].tolist() == [0, 1, 2]
    assert {request.query for request in middle.log + last.log} == {signed}
    assert not any("Authorization" in request.headers for request in middle.log + last.log)


@pytest.mark.slow
def test_many_hosts_leave_descriptors_for_the_program(serve, run):
    """256 is the default limit on macOS."""
    urls = [serve(lambda request: time.sleep(0.05)).url for _ in range(5)]
    program = f"""
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with dr.open("files/a.h5", "a") as store:
            store.add_episode(np.zeros((2001, 64, 64), np.uint8), np.arange(2000), truncated=True)
        for url in {urls}:
            dr.Sampler(dr.open(f"{{url}}/a.h5", cache_size=0), 128).sample()
            assert len(os.listdir("/dev/fd")) < 128
    """
    run(program, Service("", {}))
