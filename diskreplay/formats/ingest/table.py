"""The two objects that a reader deals in: it is given a `Job`, and it yields `Table`s."""

import base64
import shlex
from collections import Counter
from collections.abc import Collection, Container, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from diskreplay.formats.align import Tolerance
from diskreplay.formats.arrays.lazy import Array
from diskreplay.storage.manifest import CodecSetting, Field
from diskreplay.tree import Key

MAX_NOTES = 200
VARYING_LENGTH = "--episode-length"
"""In a dataset's reading, this stands for ends that no value of the option gives."""
ALIGNMENTS = ("aligned", "late-reward", "late-action-reward")
ORDERS = ("time-major", "batch-major")
PER_AGENT = "per-agent"
AXES = (*ORDERS, PER_AGENT)
LAYOUTS = (*ALIGNMENTS, *AXES)


@dataclass
class Table:
    """Named arrays that hold consecutive steps. A "/" in a name nests. Set only what the format knows."""

    format: str
    arrays: dict[str, Array]
    roles: Mapping[str, str] = field(default_factory=dict)
    """The field of each array, or group of arrays, whose name would be taken wrongly or not at all."""
    observes_rest: bool = False
    """Arrays with unknown names are parts of the observation, not extras."""
    episode: str | None = None
    """Set when the table is exactly one episode: its name, for messages."""
    lengths: np.ndarray | None = None
    """The steps in each episode, when the format lists them. An array may have one more row an episode."""
    alignment: str | None = None
    """Which step a row's action and reward belong to, where episodes have a row for their final observation."""
    channels: str = "rgb"
    """The order of the colours inside encoded images."""
    stream: int = 0
    """Where a file has several environments, each of which may gain steps at its end: the number of this one."""
    late: Collection[str] = ()
    """Arrays whose spare row is each episode's first, not its last."""
    done: str = "terminated"
    """What a `done` flag is taken to mean in this format."""
    info: dict[str, Any] = field(default_factory=dict)
    """Episode info that every episode in the table gets."""
    inner_terminations: bool = False
    """A termination flag does not end its episode, because another flag marks every end."""
    final_rows: np.ndarray | None = None
    """The numbers of the rows that hold only a final observation. Other arrays have placeholders there."""
    step_text: Collection[str] = ()
    """Text arrays that change inside some episode of the dataset, so that every step's text has to be kept."""
    field_attrs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Store attributes with a value for each field, such as "names", given by the array's name in this table."""
    is_mapped: bool = False
    """The reader has followed `--map` itself, and `roles` has every array's field."""
    ends_in_resets: bool = False
    """Where a flagged step's next observation is the following row's, it is the next episode's first."""
    is_cut: bool = False
    """The episode stops because the recording does, and not because it was over."""

    @property
    def lists_episodes(self) -> bool:
        """Whether the format says which rows each episode has."""
        return self.episode is not None or self.lengths is not None

    @property
    def is_plain(self) -> bool:
        """Whether its format leaves the meaning of its keys to their names."""
        return not set(self.roles.values()) - {"skip"}


@dataclass
class Target:
    """What decides whether the store takes a source's JPEG files and video packets as they are."""

    codecs: CodecSetting = None
    compress: bool = False
    has_codecs: bool = True
    fields: Mapping[Key, Field] = field(default_factory=dict)
    cast: Collection[str] = ()
    """The fields and groups that the user has given a dtype."""


@dataclass
class Job:
    """One import: the user's options, what its files must agree on, and the notes for the report."""

    mapping: list[tuple[str, str]] = field(default_factory=list)
    """The two sides of each `--map`."""
    done: str | None = None
    allow_pickle: bool = False
    partial: bool = False
    axes: str | None = None
    alignment: str | None = None
    episode_length: int | str | None = None
    header: bool = True
    channels: str | None = None
    clock: str | float | None = None
    tolerance: Tolerance = None
    dry_run: bool = False
    target: Target = field(default_factory=Target)

    store_attrs: Mapping[str, Any] | None = None
    """The store's attributes before the import, or None if it has no fields yet."""
    attrs: dict[str, Any] = field(default_factory=dict)
    """Attributes found in the sources. The store takes those that it lacks."""
    updated_attrs: dict[str, Any] = field(default_factory=dict)
    """Attributes that extend the store's own, and so replace them."""

    imported: Container[str] = ()
    """The tokens of the content that the store has imported before."""
    tokens: dict[str, str] = field(default_factory=dict)
    """The tokens of the datasets and episodes that this import adds, in order, each with its progress if it has one."""
    repeated_episodes: int = 0
    """Episodes that were passed over because the store has them."""
    admitted_episodes: int = 0
    """Episodes that were asked about, whether the store has them or not."""
    episode_copies: Counter[bytes] = field(default_factory=Counter)
    dataset_copies: Counter[bytes] = field(default_factory=Counter)

    reward_name: str | None = None
    """What the first table with steps calls its reward, or "" if it has none."""
    text_fields: set[str] = field(default_factory=set)
    """The text extras that the store has, or that this import has added so far."""
    topic_counts: dict[str, Counter[str]] = field(default_factory=dict)
    """For each topic of the bags so far, how many messages were used, stale and so on."""
    listed_steps: int = 0
    """The steps in the whole-file tables met so far, from which a progress bar's total is estimated."""
    folder: Path | None = None
    """The folder of the dataset that is being read, in which the files that it names are looked for."""
    names_images: bool = False
    """That dataset's images were loaded from such files."""
    reading: dict[str, None] = field(default_factory=dict)
    """The options that spell out what has been chosen for that dataset."""
    wrapped: tuple[int, int] | None = None
    """If the table at hand is a ring that has been turned: the row that it now starts with, and how many it had."""
    decodes_images: bool = False
    """Some table had encoded images."""
    findings: dict[frozenset[str], Any] = field(default_factory=dict)
    """For each set of keys, what the data of earlier files showed. It holds for later ones too short to show it."""
    unbroken: dict[frozenset[str], list[int]] = field(default_factory=dict)
    """For each set of keys, the lengths of the latest tables in which no reset was found."""
    fitting: dict[frozenset[str], list[str]] = field(default_factory=dict)
    """For each set of keys, the layouts of rows that fit every file so far."""
    notes: dict[str, dict[str, None]] = field(
        default_factory=lambda: {kind: {} for kind in ("found", "mapped", "evidence", "assumed", "skipped")}
    )

    def options(self) -> list[str]:
        """Spell the user's options that change how a file is read."""
        values: list[tuple[str, object]] = [("--map", f"{field}={name}") for field, name in self.mapping]
        values += [("--layout", self.axes), ("--layout", self.alignment), ("--episode-length", self.episode_length)]
        values += [("--done", self.done), ("--channels", self.channels)]
        spelled = [f"{option} {shlex.quote(str(value))}" for option, value in values if value]
        return spelled if self.header else [*spelled, "--no-header"]

    def afresh(self) -> "Job":
        """Return a job with the same options, for a reading that is to leave no trace in this one."""
        collected = ("attrs", "updated_attrs", "tokens", "episode_copies", "text_fields", "topic_counts", "reading")
        copies = {
            name: deepcopy(getattr(self, name)) for name in (*collected, "findings", "unbroken", "fitting", "notes")
        }
        return replace(self, **copies)

    def mentions(self, name: str) -> bool:
        """Whether the user named this key in a `--map`, which overrules any guess about it."""
        return any(name in pair for pair in self.mapping)

    def note(self, kind: str, text: str) -> None:
        """Add a line to the report. It is kept once, however many files give rise to it."""
        notes = self.notes[kind]
        if len(notes) >= MAX_NOTES and text not in notes:
            text = "more than can be listed here"
        notes[text] = None

    def assume(self, text: str) -> None:
        self.note("assumed", text)

    def show(self, evidence: str) -> None:
        self.note("evidence", evidence)

    def chose(self, option: str) -> None:
        self.reading[option] = None

    def skip(self, text: str) -> None:
        self.note("skipped", text)

    def admit_episode(self, fingerprint: bytes) -> bool:
        """Return whether the store lacks the episode with this content, and if so, record that it is being added.

        A deterministic policy records identical episodes, so the copies within one import are numbered.
        """
        self.admitted_episodes += 1
        self.episode_copies[fingerprint] += 1
        token = token_of(fingerprint, self.episode_copies[fingerprint])
        if token in self.imported:
            self.repeated_episodes += 1
            self.skip("the episodes that this store has imported before (to add them once more, pass --again)")
            return False
        self.tokens[token] = ""
        return True


def token_of(fingerprint: bytes, copy: int) -> str:
    """Eleven characters that stand for the first, second, ... dataset or episode of an import with this content."""
    return base64.urlsafe_b64encode(xxhash.xxh3_64_digest(fingerprint, seed=copy)).decode().rstrip("=")
