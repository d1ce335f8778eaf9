"""Append datasets to a store, all or nothing."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import Block, End
from diskreplay.errors import InvalidInput
from diskreplay.formats import import_sources
from diskreplay.formats.align import Tolerance
from diskreplay.formats.dtypes import IMPORTED, still_true
from diskreplay.formats.import_progress import ImportRecord, Resumption, Tally, resumption, take_out_unfinished
from diskreplay.formats.import_sources import Dataset, OnDisk, local_path
from diskreplay.formats.import_target import described, open_target
from diskreplay.formats.ingest import pipeline
from diskreplay.formats.ingest.conform import Fitter, coalesce
from diskreplay.formats.ingest.table import ALIGNMENTS, AXES, LAYOUTS, VARYING_LENGTH, Job, token_of
from diskreplay.formats.new_store import PathLike
from diskreplay.formats.next_block import read_ahead
from diskreplay.progress import Progress, silent
from diskreplay.storage.codecs.encoded import Encoded
from diskreplay.storage.codecs.settings import as_codecs
from diskreplay.store.edit.actions import MOST_NAMES, one_action
from diskreplay.store.meaning import Meaning
from diskreplay.store.schema import dtype_name
from diskreplay.store.store import Store
from diskreplay.store.view import handle_of
from diskreplay.text import counted
from diskreplay.tree import name_of

MAX_LISTED_REPEATS = 3
_NAMES_IMAGES = 0
"""The copy number of a token which says that a file names images, so that no other file is read to find out."""

_Fitted = tuple[Path, Block, int]
"""A block, with its source and an estimate of the steps in all sources."""

KeyMap = Mapping[str, str | Sequence[str]]


@dataclass
class Imported:
    """What an import added to the store, or in a dry run would add.

    Attributes:
        datasets: The files, folders that are one dataset, and Python objects that were read.
        repeats: Those passed over because the store already has their content.
        steps: The steps added.
        episodes: The episodes added.
        reward_sum: The sum of their rewards.
        ends: How many episodes were terminated, truncated and cut.
        without_final: The episodes whose final observation the source does not hold.
        fields: Each field's dtype and shape.
        found: The formats that were recognised.
        mapped: Which key became which field.
        evidence: What shows where episodes end, and what the data showed about the reading.
        assumed: What the source left open and how it was taken, with the option that says otherwise.
        skipped: What was left out, and why.
        options: The command's options that spell out this reading, as far as all the sources share it.
    """

    datasets: int = 0
    repeats: int = 0
    steps: int = 0
    episodes: int = 0
    reward_sum: float = 0.0
    ends: dict[str, int] = field(default_factory=lambda: {"terminated": 0, "truncated": 0, "cut": 0})
    without_final: int = 0
    fields: dict[str, str] = field(default_factory=dict)
    found: list[str] = field(default_factory=list)
    mapped: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)


@dataclass
class ImportSource:
    """A dataset file or folder. `attrs` are known once a block has been read, and `notes` once all have."""

    datasets: list[OnDisk]
    job: Job

    @property
    def attrs(self) -> dict[str, Any]:
        return self.job.attrs

    @property
    def notes(self) -> list[str]:
        return [f"{kind} {note}" for kind in ("assumed", "skipped") for note in self.job.notes[kind]]

    def blocks(self) -> Iterator[Block]:
        """Read from the start, in bounded memory."""
        return (block for _, block in coalesce(chain.from_iterable(map(self._blocks_of, self.datasets))))

    def _blocks_of(self, dataset: OnDisk) -> Iterator[tuple[Path, Block]]:
        path = dataset.name
        for block, _, episode in dataset.blocks(self.job):
            yield from ((path, part) for part in pipeline.as_wanted(block, path, episode, self.job))


def read_source(path: PathLike) -> ImportSource:
    """Open anything that `import_data` reads without options, for its blocks."""
    job = Job()
    return ImportSource(import_sources.on_disk([path], job), job)


def import_data(
    sources: Any,
    store: Store | PathLike,
    *,
    expert: bool = False,
    mapping: KeyMap | None = None,
    dtypes: Mapping[str, Any] | None = None,
    done: str | None = None,
    layout: str | Sequence[str] | None = None,
    episode_length: int | str | None = None,
    header: bool = True,
    channels: str | None = None,
    info: Mapping[str, Any] | None = None,
    clock: str | float | None = None,
    tolerance: Tolerance = None,
    allow_pickle: bool = False,
    partial: bool = False,
    again: bool = False,
    compress: bool | None = None,
    codecs: str | Mapping[str, Any] | None = None,
    dry_run: bool = False,
    progress: Progress = silent,
) -> Imported:
    """Append files, folders, other stores or data in memory to `store`, which is made if it does not exist.

    Formats are recognised from the content. On any error the store is as it was. Content that the store has imported
    before is passed over, whether it is a file or data in memory. A file that has grown adds only what is new. Each
    episode from a file gets the info `source_file`.

    Args:
        sources: A path or several paths. Or the data itself: a dict of arrays, a list of episodes, a list of steps
            (dicts or tuples), or a replay buffer object. Any mapping serves as a dict, and any library's array in host
            memory as an array; bfloat16 becomes float32. The data is not changed.
        store: An open store, or a path.
        expert: Put every episode in the expert segment.
        mapping: The source's key, or keys, for a field: `{"observation": "obs_old", "skip": ["debug", "rgb"]}`. The
            positions in a tuple are the keys "0", "1" and so on. A key may choose columns: "pairs[0:3]",
            "state[elbow,wrist]".
        dtypes: Casts by field, such as `{"observation": "float32"}`. The name "floats" stands for every float field.
        done: "terminated" or "truncated": what an episode's end means where the source does not tell them apart.
        layout: An order of axes ("time-major", "batch-major" or "per-agent"), an alignment ("aligned", "late-reward"
            or "late-action-reward"), or a list with one of each. An error lists the choices where one is needed.
        episode_length: The steps in each episode, or "all" if each file is one episode, whatever it looks like.
        header: False for a CSV file without one. Its columns are then called "0", "1" and so on.
        channels: "rgb" or "bgr": the order of the colours inside encoded images. They are read as RGB.
        info: Strings and numbers for the info of every episode.
        clock: For ROS bags, the topic whose messages are the steps, or a rate in Hz. By default, the slowest camera.
        tolerance: For ROS bags, how many seconds old a value may be before the episode is cut. As for `align`.
        allow_pickle: Read the data in pickles. The classes and functions that they name are not imported or run.
        partial: Import what there is of a dataset whose files are not all there.
        again: Import content that this store has imported before.
        compress: As for `open`, when `store` is a path.
        codecs: As for `open`, when `store` is a path. With neither this nor `compress`, and a store that has neither,
            a source's JPEG files and video packets are stored as they are.
        dry_run: Read and check everything, decode every frame, and write nothing.
        progress: Called with the steps so far and an estimate of their total.

    Returns:
        What was added, and what was found, mapped, assumed and skipped on the way.

    Raises:
        InvalidInput: A source is damaged, is ambiguous, does not fit the store, or has to be loaded whole and does not
            fit in memory. The message names the source, the cause and the next step.
        NotFound: A path does not exist.
        MissingDependency: The format needs an extra that is not installed.

    Example:
        ```python
        dr.import_data("demos.npz", "walker.zarr", expert=True)
        dr.import_data({"observations": o, "actions": a, "rewards": r, "terminals": t}, "walker.zarr")
        ```
    """
    if done not in (None, "terminated", "truncated"):
        raise InvalidInput(f'done is {done!r}. Give "terminated" or "truncated".')
    if channels not in (None, "rgb", "bgr"):
        raise InvalidInput(f'channels is {channels!r}. Give "rgb" or "bgr".')
    job = Job(_pairs(mapping or {}), done=done, allow_pickle=allow_pickle, partial=partial, dry_run=dry_run)
    job.clock, job.tolerance = clock, tolerance
    job.axes = _one_of(layout, AXES)
    job.alignment = _one_of(layout, ALIGNMENTS)
    job.episode_length = _checked_length(episode_length)
    job.header = header
    job.channels = channels
    setting = as_codecs(codecs)
    target = store if isinstance(store, Store) else local_path(store)
    datasets = import_sources.datasets(sources, target.path if isinstance(target, Store) else target, job)
    report = Imported()
    with ExitStack() as stack:
        opened = open_target(target, stack, compress=compress, codecs=setting, dry_run=dry_run)
        if opened is not None and not dry_run:
            details = {"sources": [dataset.name.name for dataset in datasets[:MOST_NAMES]], "count": len(datasets)}
            stack.enter_context(one_action(handle_of(opened).writing(), "import", details | {"expert": expert}))
        attrs = {} if opened is None else opened.attrs
        fields = {} if opened is None else opened.fields
        job.store_attrs = attrs if fields else None
        record = ImportRecord(attrs.get(IMPORTED, ()))
        job.imported = () if again else record
        fitter = Fitter(fields, dtypes or {}, expert, info or {}, job)
        job.target = described(target, opened, compress, setting, cast=list(fitter.dtypes))
        writable = None if dry_run else opened

        new = _not_yet_imported(datasets, report, job)
        grown = {} if again or opened is None else _grown_files(datasets, record, opened, job, expert)
        readings: list[dict[str, None]] = []

        def new_blocks() -> Iterator[tuple[Path, Block]]:
            for dataset in new:
                job.reading = {}
                readings.append(job.reading)
                lacking = _not_yet_added(dataset, grown.get(dataset.name), job)
                yield from ((dataset.name, block) for block in lacking)

        blocks = coalesce(new_blocks())

        def fitted() -> Iterator[_Fitted]:
            for name, block in map(fitter.fit, blocks):
                # The datasets still to come are taken to be as long as those so far.
                total = job.listed_steps * (len(datasets) - report.repeats) // report.datasets
                yield name, block, total

        for name, block, total in stack.enter_context(closing(_ahead_if_encoded(fitted()))):
            if writable is not None:
                _add(writable, block, name)
            _count(report, block)
            progress(report.steps, total if total >= report.steps else None)

        if not report.steps and job.repeated_episodes:  # the files changed, but the store has all their episodes
            report.repeats += report.datasets
            report.datasets = 0
        if report.datasets and not report.steps:
            raise InvalidInput(f"{datasets[0].name} holds no steps. Check that whatever wrote it finished.")
        if report.steps and (clock, tolerance) != (None, None) and not job.topic_counts:
            raise InvalidInput(f"{datasets[0].name} is no ROS bag. Leave out --clock and --tolerance, or use dr.align.")
        if report.steps and channels and not job.decodes_images:
            raise InvalidInput(f"{datasets[0].name} has no encoded images. Leave out --channels.")
        if opened is not None and opened.capacity and report.steps > opened.capacity and not expert:
            job.skip(f"all but the newest {opened.capacity:,} online steps: that is the store's capacity")
        if writable is not None and report.steps:
            writable.update_attrs(_new_attrs(attrs, record, fitter, job))

    report.fields = {name_of(key): f"{dtype_name(seen.dtype)} {seen.shape}" for key, seen in fitter.seen.items()}
    report.found = list(job.notes["found"])
    report.mapped = list(job.notes["mapped"])
    report.assumed = list(job.notes["assumed"])
    for key, count in fitter.nans.items():
        report.assumed.append(f"{name_of(key)} is NaN in {counted(count, 'step')}, and is kept so")
    report.skipped = list(job.notes["skipped"])
    report.evidence = list(job.notes["evidence"])
    report.options = _shared_options(readings, job)
    return report


def _one_of(layout: str | Sequence[str] | None, kind: Sequence[str]) -> str | None:
    layouts = [layout] if isinstance(layout, str) else list(layout or ())
    for each in layouts:
        if each not in LAYOUTS:
            raise InvalidInput(f"layout is {each!r}. Give one of {', '.join(LAYOUTS)}.")
    chosen = [each for each in kind if each in layouts]
    if len(chosen) > 1:
        raise InvalidInput(f"the layouts {' and '.join(chosen)} exclude each other. Give one of them.")
    return chosen[0] if chosen else None


def _checked_length(length: Any) -> int | str | None:
    if isinstance(length, int | np.integer) and not isinstance(length, bool) and 0 < length < 2**62:
        return int(length)
    if length is None or (isinstance(length, str) and length == "all"):
        return length
    raise InvalidInput(f'episode_length is {length!r}. Give a positive whole number of steps, or "all".')


def _shared_options(readings: list[dict[str, None]], job: Job) -> list[str]:
    """Return the user's options, and then the choices that were made for every dataset where the user made none."""
    given = job.options()
    shared = [option for option in (readings or [{}])[0] if all(option in reading for reading in readings)]
    lengths = [option for reading in readings for option in reading if option.startswith(VARYING_LENGTH)]
    if len(set(lengths)) > 1 or VARYING_LENGTH in lengths:
        shared = [option for option in shared if option not in lengths]
    settled = {option.partition("=")[0] for option in given}
    return given + [option for option in shared if option.partition("=")[0] not in settled]


def _pairs(mapping: KeyMap) -> list[tuple[str, str]]:
    pairs = []
    for name, keys in mapping.items():
        pairs += [(str(name), str(key)) for key in ([keys] if isinstance(keys, str | int) else keys)]
    return pairs


def _imported_as(dataset: Dataset, job: Job) -> bytes | None:
    """Return the fingerprint under which the store has this dataset, or None if it lacks it.

    Files of one import may be identical, as a deterministic policy's episodes are, so copies are numbered.
    Releases up to 0.2 recorded fingerprints without their supplements, and those count too.
    """
    names_images = token_of(dataset.fingerprint, _NAMES_IMAGES) in job.imported
    for fingerprint in dataset.full_fingerprint(job, names_images=names_images), dataset.fingerprint:
        if token_of(fingerprint, job.dataset_copies[fingerprint] + 1) in job.imported:
            return fingerprint
    return None


def _record(dataset: Dataset, progress: str, job: Job) -> None:
    """Give a dataset that has just been read its token."""
    fingerprint = dataset.full_fingerprint(job, names_images=job.names_images)
    job.dataset_copies[fingerprint] += 1
    if job.dataset_copies[fingerprint] > 1:
        job.assume("files with identical content are separate recordings, and all are kept")
    job.tokens[token_of(fingerprint, job.dataset_copies[fingerprint])] = progress
    if job.names_images:
        job.tokens[token_of(dataset.fingerprint, _NAMES_IMAGES)] = ""


def _not_yet_imported(datasets: list[Dataset], report: Imported, job: Job) -> Iterator[Dataset]:
    for dataset in datasets:
        if fingerprint := _imported_as(dataset, job):
            job.dataset_copies[fingerprint] += 1
            report.repeats += 1
            if report.repeats <= MAX_LISTED_REPEATS:
                job.skip(f"{dataset.name}: already imported into this store (to add it once more, pass --again)")
            if job.options():
                job.skip("the options, for what was imported before (to correct those steps, use a new store)")
            continue
        report.datasets += 1
        yield dataset


def _grown_files(
    datasets: list[Dataset], record: ImportRecord, store: Store, job: Job, expert: bool
) -> dict[Path, Resumption]:
    """Find where to go on in the files that the store has the start of. Their unfinished episodes are taken out."""
    grown = {}
    for dataset in datasets:
        earlier = record.earlier(dataset.name) if isinstance(dataset, OnDisk) else []
        if not isinstance(dataset, OnDisk) or not earlier or _imported_as(dataset, job):
            continue
        for progress in earlier:
            with closing(dataset.blocks(job.afresh())) as blocks:
                found = resumption(dataset.name, progress, blocks)
            if found:
                known = counted(sum(found.skipped.values()), "step")
                job.skip(f"the first {known} of {dataset.name}: already imported (to add all of it, pass --again)")
                job.repeated_episodes += 1
                take_out_unfinished(store, dataset.name, found, job, expert=expert)
                grown[dataset.name] = found
                break
    return grown


def _not_yet_added(dataset: Dataset, grown: Resumption | None, job: Job) -> Iterator[Block]:
    """Yield the steps of a dataset that the store lacks, and record how far a file has been read."""
    tally = Tally()
    admitted = job.admitted_episodes
    job.names_images = False
    for block, stream, episode in dataset.blocks(job):
        # A reader that knows each of its episodes again needs no record of progress.
        if isinstance(dataset, OnDisk) and job.admitted_episodes == admitted:
            tally.add(stream, block)
        new_part = grown.new_part(stream, block) if grown else block
        if new_part is not None:
            yield from pipeline.as_wanted(new_part, dataset.name, episode, job)
    _record(dataset, str(tally.progress(dataset.name)) if tally.counts else "", job)


def _ahead_if_encoded(blocks: Iterator[_Fitted]) -> Generator[_Fitted, None, None]:
    """Pixels are staged and written in the background. Packets are written at once, so the next are read meanwhile."""
    for fitted in blocks:
        if any(isinstance(rows, Encoded) for rows in fitted[1].data.values()):
            yield from read_ahead(chain([fitted], blocks))
        else:
            yield fitted


def _add(store: Store, block: Block, source: Path) -> None:
    try:
        store.add_block(block)
    except InvalidInput as error:
        raise type(error)(f"{source}: {error}") from error


def _count(report: Imported, block: Block) -> None:
    report.steps += len(block)
    report.episodes += int(np.count_nonzero(block.ends))
    report.without_final += int(np.count_nonzero(~block.final))
    for end in (End.TERMINATED, End.TRUNCATED, End.CUT):
        report.ends[end.name.lower()] += int(np.count_nonzero(block.ends == end))
    if ("reward",) in block.data:
        with np.errstate(all="ignore"):
            report.reward_sum += float(block.data["reward",].sum(dtype=np.float64))


def _new_attrs(held: Mapping[str, Any], record: ImportRecord, fitter: Fitter, job: Job) -> dict[str, Any]:
    """The store's own attributes win, and those that a cast or earlier steps would make false are left out."""
    # What the source says of its rewards need not hold for the earlier ones.
    changed = [key for key, row in fitter.given.items() if row != fitter.seen[key] or job.store_attrs is not None]
    found = still_true(Meaning(job.attrs, fitter.given).changed(fitter.seen).attrs, changed, whole=True)
    attrs = {name: value for name, value in found.items() if value and name not in held}
    return attrs | job.updated_attrs | {IMPORTED: record.extended(job.tokens, found.get(IMPORTED, ()))}
