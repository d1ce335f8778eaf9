"""From one dataset's path to its blocks, with any failure turned into a message about that path."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from diskreplay.block import Block
from diskreplay.errors import InvalidInput
from diskreplay.formats.ingest import (
    assignment,
    encoded_rows,
    end_signs,
    episode_axes,
    episode_ends,
    field_attrs,
    interleaving,
    row_alignment,
    spare_rows,
    step_texts,
)
from diskreplay.formats.ingest.blame import blaming
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.readers import registry
from diskreplay.formats.sidecar import codec
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.registry import is_store
from diskreplay.store.store import open


def blocks_of(path: Path, job: Job) -> Iterator[Block]:
    """Read one dataset: a store, one of our own exports, or anything that a reader recognises."""
    with blaming(path, is_file=True):
        if is_store(path):
            yield from _blocks_of_store(path, job)
            return
        export = _restored(path, job)
        if export:
            job.note("found", f"diskreplay export ({export.format})")
            yield from field_attrs.joined(export.blocks(), export.attrs, job)
            return
        episode_files = registry.exported_episodes(path)
        for file in episode_files:
            yield from blocks_of(file, job)
        if not episode_files:
            yield from blocks_of_tables(registry.reader_of(path).read(path, job), job, path)


def blocks_of_tables(tables: Iterable[Table], job: Job, where: object) -> Iterator[Block]:
    """Cut tables into blocks. Error messages start with `where`."""
    is_file = isinstance(where, Path)
    with blaming(where, is_file=is_file):
        for table in tables:
            job.note("found", table.format)
            with blaming(table.episode, is_file=is_file):
                yield from _blocks_of_table(table, job)


def _blocks_of_table(table: Table, job: Job) -> Iterator[Block]:
    assigned = assignment.assign(table, job)
    field_attrs.collect(assigned, job)
    for named in episode_axes.by_axis(spare_rows.separate(assigned, job), job):
        steps = row_alignment.align(named, job)
        end_signs.interpret(steps, named, job)
        interleaving.regroup(steps, job)
        encoded_rows.keep(steps, named, job)
        step_texts.keep(steps, named, job)
        if named.table.episode is None:
            job.listed_steps += steps.count
        if not steps.count or (steps.lengths is not None and not steps.lengths.all()):
            job.skip("files and episodes without a step")
        yield from encoded_rows.as_wanted(episode_ends.cut(steps, job), job)


def _blocks_of_store(path: Path, job: Job) -> Iterator[Block]:
    if job.mapping or job.done:
        raise InvalidInput("it is a store, whose fields and ends are known. Leave out --map and --done.")
    job.note("found", "diskreplay store")
    with open(path) as store:
        yield from field_attrs.joined(encoded_rows.as_wanted(store.blocks(encoded=True), job), store.attrs, job)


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


def _restored(path: Path, job: Job) -> codec.Restored | None:
    """Open one of our own exports. With `--map` or `--done` it is read as a foreign file, so that they apply."""
    if not (path.is_file() or path.is_dir()):
        return None
    try:
        export = codec.restore(path)
    except codec.Stale as error:
        job.assume(str(error))
        return None
    if export and (job.mapping or job.done):
        job.skip("the episode info and expert marks that the export carries, since --map or --done was given")
        return None
    return export
