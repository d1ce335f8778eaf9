"""diskreplay sample."""

import re
import time
from typing import TYPE_CHECKING

import click

from diskreplay_cli.common import at_option
from diskreplay_cli.terminal import print_table

if TYPE_CHECKING:
    from diskreplay import Sampler

POSITIVE = click.IntRange(1, 10**9)


class Bytes(click.ParamType):
    name = "size"

    def convert(self, value: str, param: click.Parameter | None, context: click.Context | None) -> float:
        found = re.fullmatch(r"(\d+\.?\d*(?:e\d+)?) ?(?:([kmgt])(i?))?b?", str(value).lower())
        if not found:
            self.fail(f"{value!r} is no size. Give one such as 500MB or 2GB.", param, context)
        number, prefix, is_binary = found.groups()
        return float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " ")


@click.command("sample", context_settings={"show_default": True})
@click.argument("store")
@click.option("--batch-size", type=POSITIVE, default=256, metavar="N", help="Rows in a batch.")
@click.option("--expert-ratio", type=float, metavar="SHARE", help="The share of each batch that is expert.")
@click.option("--n-step", type=POSITIVE, default=1, metavar="N", help="Sum this many rewards.")
@click.option("--frame-stack", type=POSITIVE, default=1, metavar="N", help="Stack this many observations.")
@click.option("--window", type=POSITIVE, metavar="LENGTH", help="Draw windows of steps in place of transitions.")
@click.option("--prioritized", is_flag=True, help="Draw by priority, and update priorities after each batch.")
@click.option("--field", "fields", multiple=True, metavar="NAME", help="Read only this field. Repeatable.")
@click.option("--working-set", type=Bytes(), metavar="SIZE", help="Draw from so much of STORE at a time, such as 2GB.")
@click.option("--seconds", type=click.FloatRange(0, 86400), default=1.0, metavar="S", help="How long to sample.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Seed of the draws.")
@at_option
def command(
    store: str,
    at: str | None,
    batch_size: int,
    expert_ratio: float | None,
    n_step: int,
    frame_stack: int,
    window: int | None,
    prioritized: bool,
    fields: tuple[str, ...],
    working_set: float | None,
    seconds: float,
    seed: int,
) -> None:
    """Show a batch's shapes and the sampling rate.

    It prints the key, dtype and shape of each array of a batch, then draws batches for --seconds. The rate depends on
    how much of STORE is in the page cache. STORE is not changed.

    \b
    Examples:
      diskreplay sample walker.zarr --expert-ratio 0.25
      diskreplay sample pong.zarr --batch-size 32 --n-step 3 --frame-stack 4
      diskreplay sample pusht.zarr --window 16 --field action
      diskreplay sample antmaze.zarr --batch-size 1024 --working-set 2GB --seconds 30
    """
    if window and max(n_step, frame_stack) > 1:
        raise click.UsageError("--n-step and --frame-stack shape transitions. Leave them out with --window.")

    from humanize import naturalsize

    import diskreplay as dr
    from diskreplay.sampling.sampler import stream_of
    from diskreplay.tree import flatten, name_of

    with dr.open(store, at=at) as source:
        sampler = dr.Sampler(
            source,
            batch_size=batch_size,
            seed=seed,
            expert_ratio=expert_ratio,
            select=dr.Prioritized() if prioritized else dr.Uniform(),
            shape=dr.Windows(window) if window else dr.Transitions(n_step=n_step, frame_stack=frame_stack),
            fields=list(fields) or None,
            working_set=working_set,
        )
        arrays = flatten(sampler.sample())
        items = "windows" if window else "transitions"
        click.echo(f"A batch of {batch_size:,} from {sampler.available:,} {items}:")
        rows = ((name_of(key), str(array.dtype), str(array.shape)) for key, array in arrays.items())
        print_table(("key", "dtype", "shape"), rows, text_columns=3)

        rate = batches_per_second(sampler, seconds, update_priorities=prioritized)
        waits = stream_of(sampler).sources.readers[0].reads_miss

    batch_bytes = sum(array.nbytes for array in arrays.values())
    click.echo(
        f"\n{rate:,.1f} batches/s ({1000 / rate:.3f} ms each), {rate * batch_size:,.0f} rows/s, "
        f"{naturalsize(rate * batch_bytes)}/s"
    )
    if waits and not (working_set or prioritized):
        click.echo("Batches are waiting for their rows. If STORE is larger than RAM, try --working-set 2GB.")


def batches_per_second(sampler: "Sampler", seconds: float, update_priorities: bool) -> float:
    """Draw batches for `seconds`, and at least one.

    Any batch may be the first to need a compiled loop. The clock starts again after one that compiles or loads it.
    """
    import numpy as np
    from numba.core.event import install_recorder

    errors = np.random.default_rng(0).random(sampler.batch_size)
    batches = 0
    start = time.perf_counter()
    with install_recorder("numba:compiler_lock") as compilations:
        while True:
            batch = sampler.sample()
            if update_priorities:
                sampler.update_priorities(batch["id"], errors)
            batches += 1
            elapsed = time.perf_counter() - start
            if compilations.buffer:
                compilations.buffer.clear()
                batches = 0
                start = time.perf_counter()
            elif elapsed > seconds:
                return batches / elapsed
