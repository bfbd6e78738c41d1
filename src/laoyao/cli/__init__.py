"""The `laoyao` command. Each subcommand parses its arguments, calls the library and prints the result."""

import sys
from collections.abc import Sequence

from laoyao.cli import bench, data, launching, models, serving, training  # noqa: F401  (each registers its commands)
from laoyao.cli.app import app
from laoyao.errors import UserError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. A `UserError` or `OSError` prints one line and exits with status 1."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(arguments, prog_name="laoyao")
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")


def run_command(command: str) -> None:
    """Run the subcommand `command` with this process's arguments. Wrapper scripts call this."""
    main([command, *sys.argv[1:]])
