"""diskreplay verify."""

import shlex

import click

from diskreplay.text import without_credentials
from diskreplay_cli.common import at_option
from diskreplay_cli.terminal import print_notes, printable, progress_bar

SHOWN = 20


@click.command("verify")
@click.argument("store")
@click.option("--repair", is_flag=True, help="Keep the intact steps, and set the damaged store aside.")
@at_option
def command(store: str, repair: bool, at: str | None) -> None:
    """Check a store against its checksums, and name the damaged episodes.

    It reads every step and tag, and also warns of NaN and infinite values. The exit status is 1 if damage remains.
    A crash needs no repair: this is for failing disks and incomplete copies.

    --repair deletes nothing. It writes the intact steps anew, under new ids, which takes room for a second copy. It
    leaves the store as it was beside it, with ".damaged" in its name. A damaged episode keeps its sound stretches, each
    as an episode of its own.

    \b
    Examples:
      diskreplay verify walker.zarr
      diskreplay verify walker.zarr --repair
    """
    import diskreplay as dr
    from diskreplay.tools.verify.verdict import listed

    if repair and at is not None:
        raise click.UsageError("--repair mends a whole store. Leave out --at.")
    with progress_bar("Repairing" if repair else "Verifying") as progress:
        verdict = dr.repair(store, progress=progress) if repair else dr.verify(store, at=at, progress=progress)
    print_notes(verdict.warnings, "Warning")
    print_notes(verdict.problems[:SHOWN], "Problem")
    if len(verdict.problems) > SHOWN:
        click.echo(f"There are {len(verdict.problems) - SHOWN:,} more problems.")
    if verdict.damaged_episodes:
        click.echo(f"Damaged: {listed(verdict.damaged_episodes, 100)}.")
    if verdict.damaged_tags:
        click.echo(f"{'Tags not saved' if repair else 'Damaged tags'}: {printable(', '.join(verdict.damaged_tags))}.")
    share = f"{verdict.intact_steps:,} of its {verdict.steps:,} steps"
    if not verdict.problems:
        click.echo(f"{without_credentials(store)} is OK: {verdict.steps:,} steps match their checksums.")
    elif repair:
        click.echo(f"Repaired {store}: it keeps {share}. The store as it was is now {verdict.set_aside}.")
    else:
        raise click.ClickException(
            f"{store} is damaged. Restore it from a copy, or keep {share} with: "
            f"diskreplay verify {shlex.quote(store)} --repair"
        )
