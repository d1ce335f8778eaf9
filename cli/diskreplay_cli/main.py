"""The command group: finds each command and turns failures into one message."""

import importlib
import signal
import sys
from types import FrameType
from typing import Any

import click

from diskreplay.errors import DiskReplayError
from diskreplay.text import without_credentials
from diskreplay_cli.terminal import filter_output

COMMANDS = (
    "import",
    "export",
    "info",
    "sample",
    "report",
    "view",
    "edit",
    "history",
    "undo",
    "tag",
    "revert",
    "compact",
    "merge",
    "resample",
    "convert",
    "copy",
    "verify",
)


class Commands(click.Group):
    """Loads a command's module only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"diskreplay_cli.{cmd_name}_command").command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        filter_output()  # the first thing that every run does, so that even a usage error is filtered
        ctx.color = True  # or click would silently cut escape sequences out of names that go to a pipe
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:  # it may quote an argument
            error.message = without_credentials(error.message)  # type: ignore[misc]
            raise
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except DiskReplayError as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException(
                f"out of memory or of address space. {error}\n"
                "Ask for less at once, free some memory, or raise `ulimit -v` if it is set."
            ) from error
        except BrokenPipeError:
            raise  # as in `diskreplay info ... | head`, which click ends quietly
        except OSError as error:
            from diskreplay.storage.disk import advice_for

            where = f"{without_credentials(error.filename)}: " if error.filename else ""
            raise click.ClickException(f"{where}{error.strerror or error}. {advice_for(error)}") from error


@click.group(cls=Commands, name="diskreplay", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="diskreplay")
def cli() -> None:
    """A replay buffer and dataset store for reinforcement learning that lives on disk.

    A store whose name ends in .h5 or .hdf5 is one HDF5 file; any other is a Zarr directory.

    The exit status is 0 on success, 1 after an error and 2 after a mistake in the command line.

    \b
    Examples:
      diskreplay import demos.npz walker.zarr --expert
      diskreplay info walker.zarr
      diskreplay sample walker.zarr
      diskreplay export walker.zarr walker.npz
    """


def unwind(number: int, frame: FrameType | None) -> None:
    """Leave through every `finally`, as Ctrl-C does, so that half-written output is removed."""
    sys.exit(128 + number)


def main() -> None:
    signal.signal(signal.SIGTERM, unwind)
    cli()


if __name__ == "__main__":
    main()
