"""Options and messages that several commands share."""

import json
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from diskreplay.text import counted
from diskreplay_cli.terminal import print_notes, printable

if TYPE_CHECKING:
    from diskreplay import Store
    from diskreplay.tools.output import Written


def split_pair(text: str) -> tuple[str, str]:
    """Read NAME=VALUE."""
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise click.BadParameter(f"{text!r} is not of the form NAME=VALUE.")
    return name, value


def read_pairs(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    """Read a repeated NAME=VALUE option."""
    return dict(map(split_pair, texts))


def read_choices(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> dict[str, list[str]]:
    """Read a repeated KEY=VALUE option, in which a key may have several values."""
    values: dict[str, list[str]] = {}
    for name, value in map(split_pair, texts):
        values.setdefault(name, []).append(value)
    return values


def read_codecs(ctx: click.Context, param: click.Parameter, texts: Sequence[str]) -> str | dict[str, str] | None:
    """Read a repeated [FIELD=]CODEC option into the `codecs` argument of `open`."""
    by_field = dict(split_pair(text) if "=" in text else ("*", text) for text in texts)
    if list(by_field) == ["*"]:
        return by_field["*"]
    return by_field or None


at_option = click.option("--at", metavar="NAME", help="Read the store as it was at this tag.")
codec_option = click.option(
    "--codec",
    "codecs",
    multiple=True,
    metavar="[FIELD=]CODEC",
    callback=read_codecs,
    help="Store images, or one field, as raw, zstd, lz4, or the lossy jpeg[:QUALITY], h264[:CRF] or av1[:CRF]. "
    "Without it, JPEG and video keep their bytes. Repeatable.",
)
compress_option = click.option(
    "--compress/--no-compress",
    default=None,
    help="Compress each image losslessly (Zarr stores only).",
)
dtype_option = click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    metavar="FIELD=DTYPE",
    callback=read_pairs,
    help="Cast a field. Floats may be rounded; any other change of a value is refused. Repeatable.",
)
out_option = click.option(
    "-o", "--out", required=True, metavar="OUT", help="The new store: HDF5 if it ends in .h5 or .hdf5, else Zarr."
)


def open_to_edit(store: str) -> "Store":
    import diskreplay as dr

    dr.open(store).close()  # mode "a" would make a store where a name is mistyped
    return dr.open(store, "a")


def at_tag(store: str, at: str | None) -> "Store | str":
    """A source for a call that takes a store or its path. It is closed when the command ends."""
    import diskreplay as dr

    return store if at is None else click.get_current_context().with_resource(dr.open(store, at=at))


def spell_command(*words: str) -> str:
    return printable(shlex.join(["diskreplay", *words]))


def spell_entry(entry: dict[str, Any]) -> str:
    """An entry of a store's history, on one line."""
    details = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in entry["details"].items())
    return printable(" ".join([entry["action"], *details]))


def print_way_back(store: str) -> None:
    click.echo(f"To take it back: {spell_command('undo', store)}")


def print_written(written: "Written") -> None:
    print_notes(written.notes)
    steps = counted(written.steps, "step")
    episodes = counted(written.episodes, "episode")
    click.echo(f"Wrote {printable(str(written.path))}: {steps} ({written.expert_steps:,} expert) in {episodes}.")
