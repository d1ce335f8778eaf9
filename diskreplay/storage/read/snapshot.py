"""The committed arrays of one manifest, each as a column that is read by address."""

from diskreplay.storage.backend import Backend
from diskreplay.storage.manifest import SPACES, Field, Manifest, Part, space_of
from diskreplay.storage.read import mapping
from diskreplay.storage.read.addresses import AddressLayout
from diskreplay.storage.read.column import Column
from diskreplay.storage.read.source import LocalFiles
from diskreplay.storage.records import COMMITS, INDEX
from diskreplay.tree import Key


class Snapshot:
    """Follows a store from manifest to manifest, and keeps the maps and files that still serve."""

    def __init__(self, backend: Backend):
        self._backend = backend
        self._manifest: Manifest | None = None
        self._files = LocalFiles(backend.path)
        self._may_map = True
        self._layouts: dict[str, AddressLayout] = {}
        self.columns: dict[Key | str, Column] = {}
        """Each field under its key, and each index array under its name."""
        self._by_name: dict[str, Column] = {}

    def offset(self, space: str, part: int) -> int:
        """What a row's number in a part needs added to become its address. It can change at each `move_to`."""
        return self._layouts[space].regions[part].offset

    def column_of(self, part: Part, name: str) -> Column:
        """A column that reads one of a part's arrays, even if its field has been dropped."""
        column = self._by_name.get(name)
        if column is None:
            array = part.arrays[name]
            source = self._backend.source_of([part.number], name) or self._files
            column = Column(name, array.row, self._layouts[array.space], source, self._may_map)
            column.extend(self._backend, part)
        return column

    def move_to(self, manifest: Manifest) -> None:
        """Take in the rows of `manifest`. If a chunk is missing, raise `CorruptStore` and stay readable as before."""
        if self._manifest is None:
            self._may_map = not mapping.is_on_network(self._backend.mapped_from)
        layouts = {space: self._layout(space, manifest) for space in SPACES[:-1]}
        known = self._manifest.parts if self._manifest else {}
        changed = [part for part in manifest.parts.values() if part != known.get(part.number)]
        columns = {}
        for key, (space, row) in _arrays_of(manifest).items():
            columns[key] = self._column(key, row, layouts[space], manifest, changed)
        if self._manifest is None:
            self._check_commits(manifest)
        if layouts != self._layouts:
            self._files.close()
        self._manifest = manifest
        self._layouts = layouts
        self.columns = columns
        self._by_name = {column.name: column for column in columns.values()}
        for column in columns.values():
            for part in manifest.parts.values():
                column.trim(part)

    def _layout(self, space: str, manifest: Manifest) -> AddressLayout:
        old = self._layouts.get(space)
        if old and old.fits(manifest.parts):
            return old
        return AddressLayout(space, manifest.parts.values())

    def _column(
        self, key: Key | str, row: Field, layout: AddressLayout, manifest: Manifest, changed: list[Part]
    ) -> Column:
        column = self.columns.get(key)
        name = key if isinstance(key, str) else manifest.array_of(key)
        source = self._backend.source_of(manifest.parts.keys(), name) or self._files
        if column is not None and column.source is not source:
            self._files.close()  # a cache has taken its files away, or has come to hold them all
        if column is None or column.layout is not layout or column.name != name or column.source is not source:
            column = Column(name, row, layout, source, self._may_map)
            changed = list(manifest.parts.values())
        for part in changed:
            column.extend(self._backend, part)
        return column

    def _check_commits(self, manifest: Manifest) -> None:
        """No column reads this array, and damage to it should still show at `open`."""
        for part in manifest.parts.values():
            if COMMITS in part.arrays:
                self._backend.extents(part, COMMITS, part.rows(part.arrays[COMMITS]))


def _arrays_of(manifest: Manifest) -> dict[Key | str, tuple[str, Field]]:
    arrays: dict[Key | str, tuple[str, Field]] = {key: (space_of(key), row) for key, row in manifest.fields.items()}
    arrays.update((name, array) for name, array in INDEX.items() if name != COMMITS)
    return arrays
