"""How a job that builds a new store encodes images: what it keeps as it is, what it decodes, and what it resizes."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.block import Block
from diskreplay.errors import InvalidInput
from diskreplay.formats.dtypes import named
from diskreplay.formats.new_store import PathLike, takes_settings
from diskreplay.storage.codecs.by_name import is_lossy
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.codecs.settings import ALL_FIELDS, as_codecs, check_codecs, needs_encoding, recodes, with_fields
from diskreplay.storage.images import resize_rows
from diskreplay.storage.manifest import CodecSetting, Field, Manifest
from diskreplay.store.store import Store
from diskreplay.store.view import handle_of
from diskreplay.tree import Key, covers, name_of

_DECODED_BYTES = 16 << 20


class Encoding:
    """The `compress` and `codecs` of a new store, from a job's arguments and from its sources' settings.

    Lossy rows are passed on as they are, unless the job names another codec for them. Exact rows stay exact unless it
    names a lossy one, so a lossy setting that is only inherited takes effect once the job is done.
    """

    def __init__(
        self,
        out: PathLike,
        fields: Mapping[Key, Field],
        compress: bool | None,
        codecs: Any,
        inherited_compress: bool,
        inherited_codecs: CodecSetting,
    ):
        """`fields` are those of the new store."""
        self._asked = as_codecs(codecs)
        if isinstance(self._asked, dict):
            named(fields, self._asked.keys() - {ALL_FIELDS}, "the new store")
            check_codecs(self._asked, fields)
        if not takes_settings(out):
            if needs_encoding(self._asked):
                raise InvalidInput(f"{out} would be an HDF5 store, which has no codecs. Name it .zarr.")
            inherited_compress = False
            inherited_codecs = None
        if compress is False:
            inherited_codecs = None
        self._compress = (inherited_compress if compress is None else compress) or None
        self._inherited = _only_for(fields, inherited_codecs)

    def options(self) -> dict[str, Any]:
        """The arguments for `open`, while the job writes."""
        return {"compress": self._compress, "codecs": self._overriding(_lossless(self._inherited))}

    def finish(self, store: Store) -> None:
        """Give the written store the setting for steps that are added to it later."""
        codecs = self._overriding(self._inherited)

        def change(manifest: Manifest) -> None:
            manifest.codecs = codecs

        if needs_encoding(codecs):
            handle_of(store).write(lambda writer: writer.edit(change))

    def ask_for(self, by_field: dict[str, str]) -> None:
        """Act as if the job had named these codecs, unless it has named one for all images."""
        if by_field and not isinstance(self._asked, str):
            self._asked = by_field | (self._asked or {})

    def prepare(
        self, blocks: Iterable[Block], recast: Collection[Key] = (), resized: Mapping[Key, Field] | None = None
    ) -> Iterator[Block]:
        """Yield the blocks with pixels for the fields that cannot be passed on, in pieces of bounded size."""
        resized = resized or {}
        for block in blocks:
            changed = {
                key: resized.get(key) or Field(rows.dtype, rows.shape[1:])
                for key, rows in block.data.items()
                if key in resized or (isinstance(rows, Encoded) and (key in recast or self._recodes(key, rows)))
            }
            if not changed:
                yield block
                continue
            steps = max(1, _DECODED_BYTES // sum(row.nbytes for row in changed.values()))
            for start in range(0, len(block), steps):
                piece = block.slice(start, min(start + steps, len(block)))
                pixels = {key: _pixels(piece.data[key], row) for key, row in changed.items()}
                yield replace(piece, data=piece.data | pixels)

    def _recodes(self, key: Key, rows: Encoded) -> bool:
        return recodes(self._asked, key, rows.row, rows.codec)

    def _overriding(self, inherited: CodecSetting) -> CodecSetting:
        if isinstance(self._asked, dict) and ALL_FIELDS not in self._asked:
            kept = {
                name: codec
                for name, codec in with_fields(inherited, {}).items()
                if not any(covers(asked, name) for asked in self._asked)
            }
            return kept | self._asked
        return self._asked or inherited


def _pixels(rows: np.ndarray | Encoded, row: Field) -> np.ndarray:
    out = np.empty((len(rows), *row.shape), row.dtype)
    if isinstance(rows, Encoded):
        rows.decode_into(out, np.arange(len(out)))
    else:
        resize_rows(rows, out, np.arange(len(out)))
    return out


def _only_for(fields: Collection[Key], codecs: CodecSetting) -> CodecSetting:
    """Leave out the codecs of fields that the new store lacks."""
    if not isinstance(codecs, dict):
        return codecs
    names = [ALL_FIELDS, *map(name_of, fields)]
    return {name: codec for name, codec in codecs.items() if any(covers(name, known) for known in names)} or None


def _lossless(codecs: CodecSetting) -> CodecSetting:
    if not isinstance(codecs, dict):
        return None if codecs is None or is_lossy(codecs) else codecs
    return {name: codec for name, codec in codecs.items() if not is_lossy(codec)} or None
