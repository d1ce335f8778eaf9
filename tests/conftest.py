import gc
import math
import os
import zlib
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from mounts import UNCACHED, CannotMount, two_mounts

import diskreplay as dr
from diskreplay.store import lifecycle

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking a failure takes minutes
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` tries a third of each test's cases, and the sweep tries the others.

    Outside the tests of storage, it takes them from one kind of store.
    """
    cases = defaultdict(list)
    for item in items:
        kind = item.callspec.params.get("kind") if hasattr(item, "callspec") else None
        if kind in KINDS[1:] and item.path.parent.name != "storage":
            item.add_marker(pytest.mark.sweep)
        if not item.get_closest_marker("sweep") and not item.get_closest_marker("slow"):
            cases[item.function].append(item)
    for own in cases.values():
        own.sort(key=lambda item: zlib.crc32(item.name.encode()))  # every third could be just one value of a parameter
        for item in own[math.ceil(len(own) / 3) :]:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Torch, JAX and the tests themselves are millions of objects, which every full collection would go through."""
    gc.freeze()


@dataclass(frozen=True)
class Kind:
    name: str
    suffix: str
    options: dict = field(default_factory=dict)


KINDS = [Kind("zarr", ".zarr"), Kind("compressed", ".zarr", {"compress": True}), Kind("hdf5", ".h5")]


@pytest.fixture(autouse=True)
def abandon_forgotten_writers():
    """One that was left open would commit during a later test, through its faulty disk or its count of calls."""
    earlier = lifecycle._open_handles()
    yield
    for handle in lifecycle._open_handles():
        if handle.writer and handle not in earlier:
            with suppress(OSError):  # its mount may be gone
                handle.writer.abandon()


@pytest.fixture(params=KINDS, ids=lambda kind: kind.name)
def kind(request):
    return request.param


@pytest.fixture
def make_store(kind, tmp_path):
    """Open a store of each kind for appending. Tests that need a ring skip HDF5, which has none."""
    opened = []

    def make(name="store", **options):
        if kind.name == "hdf5" and options.get("capacity"):
            pytest.skip("HDF5 stores have no capacity")
        opened.append(dr.open(tmp_path / (name + kind.suffix), "a", **kind.options, **options))
        return opened[-1]

    yield make
    for store in opened:
        store.close()


@pytest.fixture
def mount_twice(tmp_path):
    """Mount a new folder twice, as two hosts would. Without FUSE the test is skipped, unless CI insists on it."""
    with ExitStack() as stack:

        def mount(locks_cross, options=UNCACHED):
            try:
                return stack.enter_context(two_mounts(tmp_path, locks_cross, options))
            except CannotMount as error:
                if os.environ.get("DISKREPLAY_REQUIRE_FUSE"):
                    raise
                pytest.skip(str(error))

        yield mount


@pytest.fixture(params=[True, False], ids=["locks-cross", "locks-stay-local"])
def mounts(request, mount_twice):
    """Two mounts of one folder, of each sort in turn."""
    return mount_twice(locks_cross=request.param)


@pytest.fixture
def store(tmp_path):
    """An empty Zarr store, for tests to which the kind makes no difference."""
    with dr.open(tmp_path / "store", "a") as store:
        yield store


@pytest.fixture
def real():
    """The folder of real public dataset files."""
    folder = os.environ.get("DISKREPLAY_REAL_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("DISKREPLAY_REAL_DATA names no folder")
    return Path(folder)
