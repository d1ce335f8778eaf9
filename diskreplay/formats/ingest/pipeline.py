"""From one dataset's path to its blocks, with any failure turned into a message about that path."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from diskreplay.block import Block, Info
from diskreplay.errors import InvalidInput
from diskreplay.formats.ingest import (
    assignment,
    encoded_rows,
    end_signs,
    episode_axes,
    episode_ends,
    field_attrs,
    flag_checks,
    image_files,
    interleaving,
    producers,
    row_alignment,
    row_timing,
    spare_rows,
    step_texts,
)
from diskreplay.formats.ingest.blame import blaming
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.readers import registry
from diskreplay.formats.sidecar import codec
from diskreplay.formats.sidecar.export_files import npz_sidecar_fingerprint
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.kinds import is_store
from diskreplay.store.lost_heads import with_lost_heads
from diskreplay.store.store import open

SOURCE_FILE = "source_file"


class Streamed(NamedTuple):
    """A block, with its table's stream and its episode's name."""

    block: Block
    stream: int = 0
    episode: str | None = None


def blocks_of(path: Path, job: Job, info: Info) -> Iterator[Streamed]:
    """Read one dataset: a store, one of our own exports, or anything that a reader recognises.

    Stores and exports are read as they were. The episodes of any other get `info`, unless they have those keys.
    """
    with blaming(path, is_file=True):
        if is_store(path):
            yield from map(Streamed, _blocks_of_store(path, job))
            return
        export = _restored(path, job)
        if export:
            job.note("found", f"diskreplay export ({export.format})")
            yield from map(Streamed, field_attrs.joined(export.blocks(), export.attrs, job))
            return
        episode_files = registry.exported_episodes(path)
        for file in episode_files:
            yield from blocks_of(file, job, info)
        if not episode_files:
            job.folder = path if path.is_dir() else path.parent
            yield from blocks_of_tables(registry.reader_of(path).read(path, job), job, path, info)


def as_wanted(block: Block, path: Path, episode: str | None, job: Job) -> Iterator[Block]:
    """Decode the frames that the store is not to hold as they are."""
    with blaming(path, is_file=True), blaming(episode, is_file=True):
        yield from encoded_rows.as_wanted([block], job)


def blocks_of_tables(tables: Iterable[Table], job: Job, where: object, info: Info) -> Iterator[Streamed]:
    """Cut tables into blocks. Error messages start with `where`."""
    is_file = isinstance(where, Path)
    with blaming(where, is_file=is_file):
        for table in tables:
            job.note("found", table.format)
            with blaming(table.episode, is_file=is_file):
                yield from _blocks_of_table(table, job, info)
            job.wrapped = None


def _blocks_of_table(table: Table, job: Job, info: Info) -> Iterator[Streamed]:
    assigned = image_files.load(assignment.assign(producers.with_known_roles(table), job), job)
    field_attrs.collect(assigned, job)
    parts = episode_axes.by_axis(spare_rows.separate(assigned.with_small_arrays_read(), job), job)
    for named in flag_checks.checked((row_timing.settle(part.with_small_arrays_read(), job) for part in parts), job):
        steps = row_alignment.align(named, job)
        end_signs.interpret(steps, named, job)
        interleaving.regroup(steps, job)
        end_signs.divide(steps, job)
        encoded_rows.keep(steps, named, job)
        step_texts.keep(steps, named, job)
        fields = {key[0] for key in (*steps.fields, *job.target.fields)}
        steps.info = {name: value for name, value in info.items() if name not in fields} | steps.info
        if named.table.episode is None:
            job.listed_steps += steps.count
        if not steps.count or (steps.lengths is not None and not steps.lengths.all()):
            job.skip("files and episodes without a step")
        yield from (Streamed(block, named.table.stream, table.episode) for block in episode_ends.cut(steps, job))


def _blocks_of_store(path: Path, job: Job) -> Iterator[Block]:
    if job.mapping or job.done or job.episode_length:
        raise InvalidInput(
            "it is a store, whose fields and ends are known. Leave out --map, --done and --episode-length."
        )
    job.note("found", "diskreplay store")
    with open(path) as store:
        yield from field_attrs.joined(with_lost_heads(store, store.blocks(encoded=True)), store.attrs, job)


def fingerprint(path: Path) -> bytes:
    """Digest a dataset. A store's files change without its steps changing, so there the steps are digested."""
    with blaming(path, is_file=True):
        if not is_store(path):
            return registry.fingerprint(path)
        digest = xxhash.xxh3_128()
        with open(path) as store:
            for block in store.blocks(encoded=True):
                fields = [rows.digests() if isinstance(rows, Encoded) else rows for rows in block.data.values()]
                for array in (block.lengths, block.ends, block.final, *block.flags(), *fields):
                    is_text = array.dtype.kind in "UO"
                    digest.update(json.dumps(array.tolist()).encode() if is_text else np.ascontiguousarray(array).data)
                digest.update(json.dumps([list(block.data), block.infos, bool(block.expert)]).encode())
        return digest.digest()


def supplement(path: Path, job: Job, *, names_images: bool) -> bytes:
    """Digest what a file's `fingerprint` leaves out: a .npz's sidecar, and the image files beside it that it names.

    Finding those takes a reading of the file. A folder's fingerprint leaves out nothing.
    """
    if not path.is_file():
        return b""
    with blaming(path, is_file=True):
        digest = npz_sidecar_fingerprint(path)
        if names_images:
            digest += image_files.fingerprint(registry.reader_of(path).read(path, job.afresh()), path.parent)
        return digest


def _restored(path: Path, job: Job) -> codec.Restored | None:
    """Open one of our own exports. With options for its keys or ends, it is read as a foreign file, so they apply."""
    if not (path.is_file() or path.is_dir()):
        return None
    try:
        export = codec.restore(path)
    except codec.Stale as error:
        job.assume(str(error))
        return None
    if export and (job.mapping or job.done or job.episode_length):
        job.skip("the episode info and expert marks that the export carries, since options say how to read it")
        return None
    return export
