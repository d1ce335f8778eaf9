"""The command group: finds each command and turns failures into one message."""

import importlib
import signal
import sys
from types import FrameType
from typing import Any

import click

COMMANDS = ("import", "export", "info", "sample", "report", "merge", "resample", "convert", "copy", "verify")


class Commands(click.Group):
    """Loads a command's module only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"diskreplay_cli.{cmd_name}_command").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except MemoryError as error:
            raise click.ClickException(f"out of memory. {error}. Ask for less at once, or free some.") from error
        except BrokenPipeError:
            raise  # as in `diskreplay info ... | head`, which click ends quietly
        except Exception as error:
            from diskreplay.errors import DiskReplayError

            if isinstance(error, DiskReplayError):
                raise click.ClickException(str(error)) from error
            if isinstance(error, OSError):
                where = f"{error.filename}: " if error.filename else ""
                raise click.ClickException(
                    f"{where}{error.strerror or error}. Check the path, its permissions and the free space."
                ) from error
            raise


@click.group(cls=Commands, name="diskreplay", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="diskreplay")
def cli() -> None:
    """A replay buffer and dataset store for reinforcement learning that lives on disk.

    A store whose name ends in .h5 or .hdf5 is one HDF5 file; any other is a Zarr directory.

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
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    cli()


if __name__ == "__main__":
    main()
