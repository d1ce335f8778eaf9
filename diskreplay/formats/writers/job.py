"""What a writer works with: the source's fields, the columns it chose, their rows, and the notes for the user."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.block import Block, Info
from diskreplay.errors import InvalidInput
from diskreplay.formats.next_block import read_ahead
from diskreplay.formats.sidecar.codec import Recorder
from diskreplay.formats.writers.columns import PREFIX, ExportBlock, ExportColumn, Role
from diskreplay.formats.writers.survey import survey
from diskreplay.progress import Progress
from diskreplay.storage.manifest import Field
from diskreplay.store.lost_heads import with_lost_heads
from diskreplay.store.meaning import Meaning
from diskreplay.store.schema import REWARD, STRINGS
from diskreplay.store.view import View, handle_of
from diskreplay.text import counted
from diskreplay.tree import Key, name_of

BLOCK_BYTES = 8 << 20
_LONG_EPISODE = 50
FORMATS_WITH_VIDEO = ("lerobot", "lerobot-v2", "mp4")
_STANDARD_FIELDS = ("observation", "action", "reward")


@dataclass(eq=False)
class ExportedEpisode:
    """One episode of an export, for the layouts that keep each in a group or a file."""

    number: int
    sizes: list[int]
    """Rows in each column."""
    info: Info
    expert: bool


class ExportJob:
    """One export. A writer adds its columns, then consumes `parts` or `episodes` once, then stores the sidecar."""

    def __init__(
        self, view: View, format: str, out: Path, sidecar: Recorder, progress: Progress, attrs: dict[str, Any]
    ):
        self.view = view
        self.format = format
        self.out = out
        self.sidecar = sidecar
        self.attrs = attrs
        self.camera: str | None = None
        """The field that a video is to show, if the user has named one."""
        self.columns: list[ExportColumn] = []
        self.notes: list[str] = []
        self.progress = progress
        self._hide_dangling = False
        self._names = {PREFIX}

        def begin_passes() -> tuple[dict[Key, Field], list[Iterator[Block]]]:
            return view.fields, [self._blocks(keys, check=True) for keys in ([], [], list(view.fields))]

        # These passes must see the same steps, even while an open episode grows. If a field is edited from here on, the
        # last one raises, so what other passes find out about the fields holds for what is written.
        handle_of(view).share()
        fields, (survey_pass, self._size_pass, self._data_pass) = handle_of(view).read(begin_passes, refresh=True)
        self.fields = {key: self._as_written(key, row) for key, row in fields.items()}
        self.meaning = Meaning(attrs, fields)
        self.survey = survey(survey_pass)
        self.steps = self.survey.steps
        """How many steps other programs will see."""
        self.num_episodes = self.survey.episodes
        """How many episodes other programs will see."""

    def keys(self, name: str) -> list[Key]:
        """Return the fields under a top-level name."""
        return [key for key in self.fields if key[0] == name]

    def extras(self) -> list[Key]:
        return [key for key in self.fields if key[0] not in _STANDARD_FIELDS]

    def described(self, name: str) -> dict[str, Any]:
        """Return an attribute of the store that holds a JSON object, as text or as it is. Anything else is empty."""
        value = self.attrs.get(name)
        with suppress(TypeError, ValueError):
            value = json.loads(value)  # type: ignore[arg-type]
        return value if isinstance(value, dict) else {}

    def claim(self, name: str) -> str:
        """Reserve `name`, or if it is taken a name like it."""
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def add(
        self, name: str, role: Role, key: Key = (), dtype: np.dtype | None = None, shape: tuple[int, ...] | None = None
    ) -> None:
        """Add a column: of the field `key`, in its dtype and shape unless given, or else of flags."""
        own = self.fields[key] if key else Field(np.dtype(bool), ())
        given = self.claim(f"extra_{name}" if name.startswith(PREFIX) else name)
        if given != name:
            self.notes.append(f"{name_of(key) or name} is written as {given}, because {name} is taken.")
        self.columns.append(ExportColumn(given, role, dtype or own.dtype, own.shape if shape is None else shape, key))

    def add_tree(self, name: str, field: str, role: Role = Role.STEP, separator: str = "/") -> None:
        """Add a column for each array of `field`, with `name` in the place of the field's own."""
        for key in self.keys(field):
            self.add(separator.join([name, *path_of(key[1:])]), role, key)

    def add_reward(self, name: str, dtype: np.dtype | None = None, shape: tuple[int, ...] | None = None) -> None:
        """Add the column of rewards to a layout that must have one."""
        if REWARD in self.fields:
            self.add(name, Role.STEP, REWARD, dtype, shape)
        else:
            self.add(name, Role.ZERO, (), dtype or np.dtype(np.float32), shape)
            self.notes.append(f"The store has no rewards: {name} is all zeros.")

    def add_extras(self, prefix: str = "", separator: str = "/") -> None:
        """Add the extra fields. They come last, so that none takes a name that the layout gives a meaning."""
        for key in self.extras():
            self.add(prefix + separator.join(path_of(key)), Role.STEP, key)

    def has_every_next(self, name: str) -> bool:
        """Whether every step has a next observation. If not, note that the layout's optional `name` is left out."""
        if self.survey.dangling:
            episodes = counted(self.survey.dangling, "episode")
            self.notes.append(f"{name} is left out, because {episodes} stopped with no final observation.")
        return not self.survey.dangling

    def hide_dangling(self) -> None:
        """Leave the steps that have no next observation out of a layout that would have to invent one."""
        self._hide_dangling = True
        self.steps -= self.survey.dangling
        self.num_episodes -= self.survey.only_dangling
        if not self.steps:
            raise InvalidInput(
                f"{self.view.path}: no step has a next observation, which {self.format} needs. Export to d4rl instead."
            )
        if self.survey.dangling:
            episodes = counted(self.survey.dangling, "episode")
            self.notes.append(
                f"{episodes} stopped with no final observation. Other programs see each without "
                "its last step, which has no next observation. The d4rl and npz-episodes formats show every step."
            )

    def note_hidden(self, *, info: bool = False, expert: bool = False, other: str = "") -> None:
        """Say what only the sidecar holds, and where the layout stands in for something that it cannot say."""
        roles = {column.role for column in self.columns}
        if self.survey.terminated_without_final and roles & {Role.NEXT, Role.CLOSED}:
            episodes = counted(self.survey.terminated_without_final, "episode")
            self.notes.append(f"{episodes} terminated with no final observation: the one before is repeated.")
        if self.survey.cut and Role.STOPPED in roles:
            self.notes.append(f"Other programs see {counted(self.survey.cut, 'cut or open episode')} as truncated.")

        hidden = [other] if other else []
        if info and self.survey.info_types:
            hidden.append("episode info")
        if expert and self.survey.has_expert:
            hidden.append("expert marks")
        if hidden:
            self.notes.append(f"Kept only for importing again, as {self.format} has no place: {', '.join(hidden)}.")

    def blocks(self, keys: list[Key]) -> Iterator[Block]:
        """Read fields to learn about them. No checksum is checked, so none of these rows may be written."""
        return self._blocks(keys, check=False)

    def parts(self, *, copy_finals: bool = True) -> Iterator[ExportBlock]:
        """Yield all the data, recording in the sidecar whatever the columns leave out.

        Where episodes are long, a copy of their final observations is small, and spares an import from reading the
        columns of next observations. `copy_finals` lets the sidecar hold one.
        """
        columns = self.columns
        if copy_finals and self.steps >= _LONG_EPISODE * self.num_episodes:
            columns = [column for column in columns if column.role != Role.NEXT]
        self.sidecar.start(self.format, self.fields, columns, self.attrs)

        # During a transaction, another thread would wait for ever to read.
        writer = handle_of(self.view).writer
        in_transaction = writer is not None and writer.in_transaction
        blocks = self._data_pass if in_transaction else read_ahead(self._data_pass)
        done = 0
        for part in self._as_exported(blocks):
            self.sidecar.add(part)
            yield part
            done += len(part.block)
            self.progress(done, self.survey.steps)

    def episodes(self) -> Iterator[tuple[ExportedEpisode, Iterator[list[np.ndarray]]]]:
        """Yield each episode with its pieces, which are one array for each column."""
        for episode, pieces in groupby(self._pieces(), key=lambda piece: piece[0]):
            yield episode, (arrays for _, arrays in pieces)

    def _blocks(self, keys: list[Key], check: bool) -> Iterator[Block]:
        blocks = with_lost_heads(self.view, self.view.blocks(keys, BLOCK_BYTES, check=check))
        return map(self._with_fixed_text, blocks)

    def _as_written(self, key: Key, row: Field) -> Field:
        """Text is padded to its longest string. HDF5 has no type for NumPy's strings, so there it is UTF-8."""
        if row.dtype != STRINGS or self.format in FORMATS_WITH_VIDEO:
            return row
        longest = 1
        for block in self.view.blocks([key], check=False):
            for string in set(block.data[key].ravel().tolist()):
                if string.endswith("\0"):
                    raise InvalidInput(
                        f"{name_of(key)} has a text that ends in a NUL character, which {self.format} would lose: "
                        f"{string[-40:]!r}. Strip those with store.derive, or leave the field out with "
                        "`diskreplay resample --drop-field`."
                    )
                longest = max(longest, len(string.encode(errors="surrogatepass")))
        is_hdf5 = self.format in ("d4rl", "minari", "robomimic")
        return Field(np.dtype(("S" if is_hdf5 else "U", longest)), row.shape)

    def _with_fixed_text(self, block: Block) -> Block:
        for key, values in block.data.items():
            dtype = self.fields[key].dtype
            if dtype.kind == "S":
                values = np.char.encode(values.astype(str), "utf-8", "surrogatepass")
            if dtype.kind in "SU":
                block.data[key] = values.astype(dtype)
        return block

    def _as_exported(self, blocks: Iterator[Block]) -> Iterator[ExportBlock]:
        for block, following in pairwise(chain(blocks, [None])):
            assert block is not None
            yield ExportBlock.of(block, following, self._hide_dangling)

    def _sizes(self) -> Iterator[list[int]]:
        """Yield each episode's rows in each column. Only the index is read."""
        sizes = np.zeros(len(self.columns), np.int64)
        for part in self._as_exported(self._size_pass):
            piece_sizes = np.stack([column.counts(part) for column in self.columns], axis=1)
            for counts, closes in zip(piece_sizes, part.closes, strict=True):
                sizes += counts
                if closes:
                    yield sizes.tolist()
                    sizes[:] = 0

    def _pieces(self) -> Iterator[tuple[ExportedEpisode, list[np.ndarray]]]:
        numbered_sizes = enumerate(self._sizes())
        episode = None
        for part in self.parts():
            block = part.block
            sources = [(column.values(part), column.starts(part), column.counts(part)) for column in self.columns]
            for piece in np.flatnonzero(part.shown):
                if episode is None:
                    number, sizes = next(numbered_sizes)
                    episode = ExportedEpisode(number, sizes, block.infos[piece] if block.infos else {}, block.expert)
                yield episode, [rows[starts[piece] : starts[piece] + counts[piece]] for rows, starts, counts in sources]
                if part.closes[piece]:
                    episode = None


def as_valid_utf8(text: str) -> str:
    """Replace half of a surrogate pair, which Parquet and HDF5 refuse, with a question mark."""
    return text.encode(errors="replace").decode()


def path_of(key: Key) -> list[str]:
    """Spell the parts of a key so that each is one entry of a folder, a zip or an HDF5 group."""
    return [re.sub(r"[/\\\x00\ud800-\udfff]|^\.|^$", "_", str(part)) for part in key]
