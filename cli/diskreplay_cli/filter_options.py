"""The options that choose episodes, which `resample` and `export` share."""

from collections.abc import Callable
from typing import Any

import click

from diskreplay_cli.common import read_choices

_OPTIONS = [
    click.option("--min-return", type=float, metavar="R", help="Keep episodes with at least this return."),
    click.option("--max-return", type=float, metavar="R", help="Keep episodes with at most this return."),
    click.option("--min-length", type=int, metavar="N", help="Keep episodes of at least N steps."),
    click.option("--max-length", type=int, metavar="N", help="Keep episodes of at most N steps."),
    click.option(
        "--end",
        type=click.Choice(["terminated", "truncated", "cut", "open"]),
        multiple=True,
        help="Keep episodes that end so. Repeatable.",
    ),
    click.option("--segment", type=click.Choice(["expert", "online"]), help="Keep one segment."),
    click.option(
        "--where",
        multiple=True,
        metavar="KEY=VALUE",
        callback=read_choices,
        help="Keep episodes with this info. Repeatable: values of one key are alternatives, and all keys must match.",
    ),
    click.option(
        "--drop",
        type=int,
        multiple=True,
        metavar="POSITION",
        help="Leave out the episode at this position. Repeatable.",
    ),
    click.option(
        "--drop-id",
        "drop_ids",
        type=int,
        multiple=True,
        metavar="ID",
        help="Leave out the episode with this id. Repeatable.",
    ),
    click.option("--top", type=float, metavar="SHARE", help="Keep this share of episodes, the best by return."),
    click.option("--fraction", type=float, metavar="SHARE", help="Keep a random share of episodes."),
    click.option("--count", type=int, metavar="N", help="Keep N random episodes."),
    click.option(
        "--expert-share", type=float, metavar="SHARE", help="Drop episodes until this share of steps is expert."
    ),
    click.option("--balance", metavar="KEY", help="Keep the same number of episodes for each value of this info."),
    click.option("--seed", type=int, metavar="N", help="Seed of the random choices. By default 0."),
]


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def with_filters(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were given, as Python takes them: there `--end` and `--segment` are part of `where`."""
    options = dict(options)
    end = options.pop("end")
    segment = options.pop("segment")
    if end:
        options["where"]["end"] = list(end)
    if segment:
        options["where"]["expert"] = [segment == "expert"]
    return {name: value for name, value in options.items() if value not in (None, (), {})}
