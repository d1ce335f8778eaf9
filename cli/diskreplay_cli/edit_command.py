"""diskreplay edit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from diskreplay.text import counted, first_few
from diskreplay_cli.common import open_to_edit, print_way_back, read_choices, read_pairs, split_pair
from diskreplay_cli.terminal import printable, progress_bar

if TYPE_CHECKING:
    from diskreplay import Store, View

OF_EPISODES = ("--set", "--unset", "--delete", "--trim", "--trim-idle", "--mark-expert")
NEED_A_CHOICE = {"--unset", "--delete", "--trim", "--mark-expert"}
"""A forgotten --episode would make these take something from every episode."""
HOW_TO_CHOOSE = "needs --episode or --where to say which episodes, or --all for every one."


def read_slice(ctx: click.Context, param: click.Parameter, text: str | None) -> slice | None:
    if text is None:
        return None
    try:
        start, stop = (int(bound) if bound else None for bound in text.split(":"))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not of the form A:B, as in 15:200, 15: or :-30.") from None
    return slice(start, stop)


@click.command("edit")
@click.argument("store")
@click.option("--episode", "positions", type=int, multiple=True, metavar="N", help="Choose by position. Repeatable.")
@click.option("--where", multiple=True, metavar="KEY=VALUE", callback=read_choices, help="Choose by info. Repeatable.")
@click.option("--all", "everything", is_flag=True, help="Choose every episode.")
@click.option("--set", "labels", multiple=True, metavar="KEY=VALUE", callback=read_pairs, help="Set info. Repeatable.")
@click.option("--unset", multiple=True, metavar="KEY", help="Remove a key of info. Repeatable.")
@click.option("--delete", is_flag=True, help="Delete the chosen episodes. They can be restored until compact.")
@click.option("--trim", metavar="A:B", callback=read_slice, help="Keep steps A to B - 1. Negative counts from the end.")
@click.option("--trim-idle", is_flag=True, help="Cut off the long pauses at the start and the end that report flags.")
@click.option("--mark-expert", is_flag=True, help="Move the chosen episodes to the demonstrations.")
@click.option("--restore", type=int, multiple=True, metavar="ID", help="Bring a deleted episode back. Repeatable.")
@click.option("--rename", metavar="OLD=NEW", help="Rename a field.")
@click.option("--drop-field", "drop", multiple=True, metavar="FIELD", help="Remove a field. Repeatable.")
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
def command(
    store: str, positions: tuple[int, ...], where: dict[str, list[str]], everything: bool, dry_run: bool, **edits: Any
) -> None:
    """Label, delete or trim episodes, or rename or drop a field, in place.

    Give one edit. It applies to the episodes that both --episode and --where choose, or with --all to every one.
    --trim-idle needs no choice, and neither does a --set that replaces no value. --where id=ID chooses by id.

    Each edit is atomic, and others may record and sample meanwhile. `diskreplay undo` takes it back, until
    `diskreplay compact` returns the space.

    \b
    Examples:
      diskreplay edit robot.zarr --episode 3 --episode 7 --set success=false
      diskreplay edit robot.zarr --where success=false --delete
      diskreplay edit robot.zarr --trim-idle --dry-run
      diskreplay edit robot.zarr --rename observation/cam0=observation/wrist
    """
    import diskreplay as dr
    from diskreplay.store.view import handle_of
    from diskreplay.tools.curate import choose

    flags = {"labels": "--set", "drop": "--drop-field"}
    given = {flags.get(name, f"--{name.replace('_', '-')}") for name, value in edits.items() if value}
    if not given or (len(given) > 1 and given != {"--set", "--unset"}):
        raise click.UsageError(f"give one of {', '.join(OF_EPISODES)}, --restore, --rename and --drop-field.")
    if everything and (positions or where):
        raise click.UsageError("--all chooses every episode. Leave it out beside --episode or --where.")
    has_choice = bool(positions or where or everything)
    if has_choice and given.isdisjoint(OF_EPISODES):
        raise click.UsageError(f"{given.pop()} takes no --episode, --where or --all.")
    if not has_choice and given & NEED_A_CHOICE:
        raise click.UsageError(f"{min(given & NEED_A_CHOICE)} {HOW_TO_CHOOSE}")

    with dr.open(store) if dry_run else open_to_edit(store) as opened:
        entries = handle_of(opened).rows.manifest.entries
        if given.isdisjoint(OF_EPISODES):
            edit_store(opened, edits["restore"], edits["rename"], edits["drop"])
        else:
            chosen = choose(opened, positions, where)
            if not chosen.num_episodes:
                raise click.ClickException(f"no episode of {store} is chosen. `diskreplay info --episodes` lists them.")
            edit_episodes(opened, chosen, edits, has_choice)
        if opened.writable and handle_of(opened).rows.manifest.entries > entries:
            print_way_back(store)


def edit_episodes(store: "Store", chosen: "View", edits: dict[str, Any], has_choice: bool) -> None:
    if edits["trim"] or edits["trim_idle"]:
        trim_episodes(store, chosen, edits["trim"])
    elif edits["delete"]:
        delete_episodes(store, chosen)
    elif edits["mark_expert"]:
        mark_episodes(store, chosen.online)
    else:
        label_episodes(store, chosen, edits["labels"], edits["unset"], may_replace=has_choice)


def label_episodes(
    store: "Store", chosen: "View", labels: dict[str, str], unset: Sequence[str], may_replace: bool
) -> None:
    from diskreplay.store.edit.episodes import checked_info
    from diskreplay.store.view import handle_of
    from diskreplay.tools.curate import count_other_values, info_value

    info = {name: info_value(store, name, text) for name, text in labels.items()} | dict.fromkeys(unset)
    checked_info(handle_of(store).rows.manifest, info)
    for name, value in info.items():
        if not may_replace and (others := count_other_values(chosen, name, value)):
            raise click.UsageError(
                f"--set would replace {printable(name)} on {counted(others, 'episode')}, so it {HOW_TO_CHOOSE}"
            )
    if store.writable:
        store.set_info(chosen, **info)
    changes = ", ".join(f"no {name}" if value is None else f"{name}={value!r}" for name, value in info.items())
    say(store, "Set", "set", f"{changes} on {counted(chosen.num_episodes, 'episode')}.")


def delete_episodes(store: "Store", chosen: "View") -> None:
    ids = chosen.episodes["id"].tolist()
    size = _size(chosen)
    if store.writable:
        store.delete(chosen)
    say(store, "Deleted", "delete", f"{size}. Ids for --restore: {first_few(ids)}.")


def mark_episodes(store: "Store", chosen: "View") -> None:
    size = _size(chosen)
    if store.writable:
        with progress_bar("Copying"):
            store.mark_expert(chosen)
    say(store, "Marked", "mark", f"{size} as expert, under new ids.")


def trim_episodes(store: "Store", chosen: "View", steps: slice | None) -> None:
    """With no `steps`, cut off pauses."""
    from diskreplay.store.edit.episodes import kept_steps, trim_each
    from diskreplay.tools.curate import without_pauses

    index = chosen.episodes.columns(["id", "length"])
    lengths = dict(zip(index["id"].tolist(), index["length"].tolist(), strict=True))
    ends_left = 0
    if steps is None:
        with progress_bar("Finding pauses") as progress:
            slices, ends_left = without_pauses(chosen, progress)
    else:
        slices = dict.fromkeys(lengths, steps)
    losses = [lengths[id] - len(kept_steps(id, range(lengths[id]), own)) for id, own in slices.items()]
    if store.writable:
        trim_each(store, slices)
    trimmed = [loss for loss in losses if loss]
    say(store, "Trimmed", "trim", f"{counted(sum(trimmed), 'step')} from {counted(len(trimmed), 'episode')}.")
    if ends_left:
        click.echo(
            f"Left the idle end of {counted(ends_left, 'episode')}, since it holds a reward or a termination, "
            "or is still being recorded."
        )


def edit_store(store: "Store", restore: Sequence[int], rename: str | None, drop: Sequence[str]) -> None:
    from diskreplay.store.edit import episodes, fields
    from diskreplay.store.view import handle_of

    # Each edit is tried on a copy first, so that a dry run refuses what a real one would.
    rehearsal = handle_of(store).rows.manifest.copy()
    if rename:
        old, new = split_pair(rename)
        fields.rename_in(rehearsal, old, new)
        if store.writable:
            store.rename(old, new)
        say(store, "Renamed", "rename", f"{old} to {new}.")
    elif drop:
        fields.drop_from(rehearsal, drop)
        if store.writable:
            store.drop(*drop)
        say(store, "Dropped", "drop", f"{', '.join(drop)}. `diskreplay compact` returns the space.")
    else:
        episodes.restorable(handle_of(store), restore)
        count = len(set(restore).intersection(store.deleted["id"].tolist()))
        if store.writable:
            store.restore(restore)
        say(store, "Restored", "restore", f"{counted(count, 'episode')}.")


def say(store: "Store", did: str, would: str, what: str) -> None:
    """Report an edit. In a dry run the store is open only for reading."""
    verb = did if store.writable else f"Would {would}"
    click.echo(f"{verb} {printable(what)}")


def _size(view: "View") -> str:
    return f"{counted(view.num_episodes, 'episode')} ({counted(len(view), 'step')})"
