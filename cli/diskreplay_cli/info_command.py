"""diskreplay info."""

import json
from collections.abc import Iterable
from typing import Any

import click

from diskreplay.text import first_few
from diskreplay_cli.common import at_option
from diskreplay_cli.terminal import print_table, printable

MOMENTS = ("mean", "std", "min", "max")
MAX_ELEMENT_ROWS = 32
"""Fields with at most this many elements get a row of statistics for each."""
KIND_NAMES = {"zarr": "Zarr", "hdf5": "HDF5"}


@click.command("info")
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with null for NaN and infinities.")
@click.option("--stats", is_flag=True, help="Add each field's mean, std, min and max. Reads every step.")
@click.option("--episodes", is_flag=True, help="List each episode's position, id, length, return, end and info.")
@at_option
def command(store: str, as_json: bool, stats: bool, episodes: bool, at: str | None) -> None:
    """Show what a store holds.

    STORE is a path or a URL. No step data is read, except with --stats.

    --json prints what `diskreplay.describe` returns. With --episodes it adds "episode_list", an object an episode.

    \b
    Examples:
      diskreplay info walker.zarr
      diskreplay info walker.zarr --stats --json
      diskreplay info walker.zarr --episodes | less
    """
    import diskreplay as dr
    from diskreplay.tools.describe import listing

    with dr.open(store, at=at, cache_size=0) as view:
        show(dr.describe(view, stats=stats), listing(view) if episodes else None, as_json, at)


def show(summary: dict[str, Any], episodes: Iterable[dict[str, Any]] | None, as_json: bool, at: str | None) -> None:
    if as_json:
        print_json(summary, episodes)
        return
    print_summary(summary, at)
    if "stats" in summary:
        print_table(("field", *MOMENTS), statistics_rows(summary["stats"]))
    if episodes is not None:
        print_listing(episodes, summary["info"])


def print_json(summary: dict[str, Any], episodes: Iterable[dict[str, Any]] | None) -> None:
    text = json.dumps(summary, indent=2)
    if episodes is None:
        click.echo(text)
        return
    # Row by row, because a store may have more episodes than fit in memory as text.
    click.echo(text.removesuffix("\n}") + ',\n  "episode_list": [', nl=False)
    separator = ""
    for row in episodes:
        click.echo(f"{separator}\n    {json.dumps(row)}", nl=False)
        separator = ","
    click.echo("\n  ]\n}")


def number(value: float | None) -> str:
    if value is None:
        return "not finite"
    if 1e5 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value + 0:,.5g}"  # adding 0 turns -0.0 into 0.0


def spread(values: dict[str, float] | None) -> list[str]:
    return [number(values[name]) if values else "" for name in ("mean", "min", "max")]


def print_summary(summary: dict[str, Any], at: str | None) -> None:
    from humanize import naturalsize

    kind = KIND_NAMES[summary["kind"]]
    if summary["compress"]:
        kind = f"compressed {kind}"
    size = "" if summary["bytes"] is None else f", {naturalsize(summary['bytes'])}"
    tag = "" if at is None else f" at the tag {printable(at)}"
    click.echo(f"{printable(summary['path'])}{tag}: {kind} store{size}")
    lines = {
        "steps": f"{summary['steps']:,}",
        "episodes": f"{summary['episodes']:,}",
        "ends": ", ".join(f"{count:,} {end}" for end, count in summary["ends"].items() if count),
        "reward sum": number(summary["reward_sum"]),
        "capacity": f"{summary['capacity']:,} online steps" if summary["capacity"] else "",
        "episode info": ", ".join(summary["info"]),
        "attributes": ", ".join(summary["attrs"]),
        "fingerprint": summary["fingerprint"],
        "tags": first_few(summary["tags"]),
        "versions": f"{naturalsize(summary['held_bytes'])} held only by tags and undo" if summary["held_bytes"] else "",
    }
    for name, text in lines.items():
        if text:
            click.echo(f"  {name:<14}{printable(text)}")
    print_table(
        ("segment", "steps", "episodes", "mean\nreturn", "min", "max", "mean\nlength", "min", "max"),
        (
            (name, f"{part['steps']:,}", f"{part['episodes']:,}", *spread(part["return"]), *spread(part["length"]))
            for name, part in summary["segments"].items()
        ),
    )
    fields = [(name, field["dtype"], str(tuple(field["shape"]))) for name, field in summary["fields"].items()]
    codecs = [field["codec"] for field in summary["fields"].values()]
    if set(codecs) - {"raw"}:
        rows = [(*field, codec) for field, codec in zip(fields, codecs, strict=True)]
        print_table(("field", "dtype", "shape", "codec"), rows, text_columns=4)
    elif fields:
        print_table(("field", "dtype", "shape"), fields, text_columns=3)


def statistics_rows(stats: dict[str, Any]) -> Iterable[tuple[str, ...]]:
    import numpy as np

    for name, whole in stats.items():
        yield name, *(number(whole[moment]) for moment in MOMENTS)
        elements = whole.get("elements")
        if elements is None or np.size(elements["mean"]) > MAX_ELEMENT_ROWS:
            continue
        arrays = [np.array(elements[moment], object) for moment in MOMENTS]
        for index in np.ndindex(arrays[0].shape):
            yield f"  {list(index)}", *(number(array.item(index)) for array in arrays)


def print_listing(episodes: Iterable[dict[str, Any]], info_keys: list[str]) -> None:
    """Print in fixed columns, so that the first row shows before the last is formatted."""

    def print_row(*cells: Any) -> None:
        click.echo("{:>8}  {:>14}  {:<7}  {:>8}  {:>11}  {:<10}  {}".format(*cells).rstrip())

    click.echo()
    print_row("position", "id", "segment", "length", "return", "end", "info" if info_keys else "")
    for row in episodes:
        segment = "expert" if row["expert"] else "online"
        info = " ".join(f"{printable(key)}={row[key]!r}" for key in info_keys if row[key] is not None)
        print_row(row["position"], row["id"], segment, row["length"], number(row["return"]), row["end"], info)
