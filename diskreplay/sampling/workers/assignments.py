"""Passing settings that are assigned during training on to the copies of a sampler in workers."""

import json
import os
from collections.abc import Iterator
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from diskreplay.errors import FixedSetting, InvalidInput
from diskreplay.sampling.workers.shared_file import SharedFile


class Assignments:
    """The latest value of each setting, in a file. A copy takes those that were posted after it was made."""

    def __init__(self) -> None:
        self._file = SharedFile()
        self._count = 0
        self._latest: dict[tuple[int, str], tuple[int, str | None]] = {}
        """For a part's position and a setting's name: the count when it was posted, and its value as JSON."""

    def post(self, position: int, name: str, value: Any) -> None:
        """In the training process: pass a value on. Anywhere else this does nothing."""
        if self._file.owner != os.getpid():
            return
        self._count += 1
        try:
            self._latest[position, name] = self._count, json.dumps(value)
        except TypeError:
            self._latest[position, name] = self._count, None
        with self._file.locked():
            self._file.replace(json.dumps(list(self._latest.items())).encode())

    def news(self, sampler: Any) -> Iterator[tuple[Any, str, Any]]:
        """In a worker: each part of its sampler that has a new value, with the setting's name and that value."""
        with self._file.locked():
            posted = json.loads(self._file.read() or b"[]")
        seen = self._count
        for (position, name), (count, text) in posted:
            if count <= seen:
                continue
            if text is None:
                raise not_passed_on(name)
            self._count = max(self._count, count)
            yield _parts_of(sampler)[position], name, json.loads(text)


ASSIGNMENTS: WeakKeyDictionary[Any, Assignments] = WeakKeyDictionary()
"""For each sampler that may have workers."""


class Assignable:
    """A part of a sampler whose settings can be assigned during training. Each is checked, and passed on to workers."""

    fixed: ClassVar[tuple[str, ...]] = ()
    """The settings that cannot."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.fixed and name in vars(self):
            kind = type(self).__name__
            raise FixedSetting(f"the {name} of {kind} is fixed. Make another {kind}, and a sampler with it.")
        value = self._checked(name, value)
        super().__setattr__(name, value)
        announce(self, name, value)

    def _checked(self, name: str, value: Any) -> Any:
        return value


def announce(part: object, name: str, value: Any) -> None:
    """Call this when a setting of a sampler, or of its source, selector or transforms, has been assigned."""
    for sampler, assignments in list(ASSIGNMENTS.items()):
        for position, own in enumerate(_parts_of(sampler)):
            if own is part:
                assignments.post(position, name, value)


def not_passed_on(name: str) -> InvalidInput:
    return InvalidInput(
        f"{name} was assigned after these workers had started, and cannot reach them. Make a new DataLoader after "
        "assigning it."
    )


def _parts_of(sampler: Any) -> list[Any]:
    of_sources = [own for source in getattr(sampler.source, "parts", ()) for own in source.transforms]
    return [sampler, sampler.source, sampler.select, *sampler.transforms, *of_sources]
