"""Look at the inputs of a merge before their steps are read. No file stays open, so there may be any number."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.dtypes import still_true
from diskreplay.formats.new_store import PathLike
from diskreplay.storage.kinds import is_store
from diskreplay.storage.manifest import CodecSetting, Field
from diskreplay.storage.url import is_url
from diskreplay.store.meaning import Meaning
from diskreplay.store.schema import STRINGS, holds_strings
from diskreplay.store.store import Store
from diskreplay.store.view import View, handle_of, selection_of
from diskreplay.text import without_credentials
from diskreplay.tools.output import reading
from diskreplay.tree import Key

if TYPE_CHECKING:
    from diskreplay.formats.import_data import ImportSource

MergeSource = View | PathLike


@dataclass
class Input:
    """One source of a merge: a store, a view or a dataset file."""

    source: MergeSource
    name: str
    fields: Mapping[Key, Field]
    info: dict[str, np.dtype]
    attrs: Mapping[str, Any]
    steps: int | None = None
    """A dataset file's are not known until it has been read."""
    compress: bool = False
    codecs: CodecSetting = None
    file: "ImportSource | None" = None
    expert: bool = False
    """Whether all its episodes are to become expert."""
    orders: dict[Key, np.ndarray] = field(default_factory=dict)
    """The vectors whose elements must be moved, each with the index that does it."""

    @property
    def meaning(self) -> Meaning:
        return Meaning(self.attrs, self.fields)

    def recast(self, dtypes: Mapping[Key, np.dtype]) -> list[Key]:
        """Return the fields to which `dtypes` gives another dtype."""
        return [key for key, row in self.fields.items() if dtypes.get(key, row.dtype) != row.dtype]


def examine_all(sources: Iterable[MergeSource], expert: Iterable[MergeSource]) -> list[Input]:
    """Examine `sources`, and then the `expert` sources that are not among them."""
    sources = _as_list(sources)
    expert = _as_list(expert)
    listed = set(map(_identity, sources))
    marked = set(map(_identity, expert))
    unlisted = [source for source in expert if _identity(source) not in listed]
    by_place = defaultdict(list)
    for source in sources:
        by_place[_place(source)].append(source)
    for marked_source in unlisted:
        for source in by_place[_place(marked_source)]:
            _refuse_overlap(marked_source, source)
    sources += unlisted
    if not sources:
        raise InvalidInput("there is nothing to merge. Give at least one store or dataset file.")

    inputs = []
    for source in sources:
        if isinstance(source, View) or is_url(source) or is_store(source):
            each = examine_store(source)
        else:
            each = _examine_file(source)
        each.expert = _identity(source) in marked
        inputs.append(each)
    return inputs


def examine_store(source: MergeSource) -> Input:
    with reading(source) as view:
        handle_of(view).refresh()  # what another handle has deleted must stay behind
        columns = view.select([]).episodes
        return Input(
            source,
            name=str(view.path),
            fields=view.fields,
            info={name: columns[name].dtype for name in columns.info_keys()},
            attrs=still_true(view.attrs, (), whole=isinstance(view, Store)),
            steps=len(view),
            compress=view.compress,
            codecs=view.codecs,
        )


def _examine_file(path: PathLike) -> Input:
    """Learn a dataset's fields from its first block."""
    from diskreplay.formats.import_data import read_source  # slow to import, and merging stores does not need it

    try:
        file = read_source(path)
        first = next(file.blocks(), None)
    except InvalidInput as error:
        suggests_options = " --" in str(error)
        if not suggests_options:
            raise
        raise InvalidInput(
            f"{error}\nThose are options of `diskreplay import`: import it, then merge the store."
        ) from error
    if first is None:
        raise InvalidInput(f"{path} holds no steps. Leave it out.")
    return Input(
        path,
        name=str(path),
        fields={
            key: Field(STRINGS if holds_strings(array.dtype) else array.dtype, array.shape[1:])
            for key, array in first.data.items()
        },
        info={name: np.asarray(value).dtype for info in first.infos or () for name, value in info.items()},
        attrs=file.attrs,
        file=file,
    )


def _as_list(sources: Iterable[MergeSource]) -> list[MergeSource]:
    return [sources] if isinstance(sources, View | str | os.PathLike) else list(sources)


def _refuse_overlap(expert: MergeSource, source: MergeSource) -> None:
    """For two sources in the same store."""
    with reading(expert) as marked, reading(source) as listed:
        if np.isin(marked.episodes["id"], listed.episodes["id"]).any():
            raise InvalidInput(
                f"some episodes of {listed.path} are both in a source and in another view under `expert`, so they "
                "would come twice. Give views that do not overlap, or call mark_expert on the merged store."
            )


def _identity(source: MergeSource) -> Hashable:
    """Equal for two sources that are the same view, or that name the same whole store or file."""
    if not isinstance(source, View) or (isinstance(source, Store) and handle_of(source).backend.tag is None):
        return _place(source)
    return _place(source), handle_of(source).backend.tag, selection_of(source).definition


def _place(source: MergeSource) -> Path | str:
    """Equal for two sources in the same store or file."""
    if isinstance(source, View):
        return _place(source.path)
    if is_url(source):
        return without_credentials(source).rstrip("/")
    return Path(source).expanduser().resolve()
