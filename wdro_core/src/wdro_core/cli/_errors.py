"""Turns wdro's errors into a message and an exit code, and gives every command `--json`."""

import json
import shlex
from typing import Any

import click

from wdro_core.cli._text import printable
from wdro_core.errors import ConvergenceError, InfeasibleError, InputError, WdroError

_JSON = "wdro.json"
_ARGUMENTS = "wdro.arguments"

_OUTCOMES: tuple[tuple[type[Exception], str, int], ...] = (
    (InputError, "input", 2),
    (OSError, "input", 2),
    (InfeasibleError, "infeasible", 3),
    (ConvergenceError, "convergence", 4),
    (WdroError, "plugin", 5),
)


def _remember_json(context: click.Context, _: click.Parameter, value: bool) -> bool:
    context.meta[_JSON] = value
    return value


json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    is_eager=True,
    callback=_remember_json,
    help="Print the result, or the error, as JSON.",
)


def echo_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def command_line() -> str:
    """The running command, as it could be typed again."""
    return shlex.join(["wdro", *click.get_current_context().meta[_ARGUMENTS]])


class ReportingGroup(click.Group):
    """A group whose commands end a user's mistake with a message, never a traceback."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = tuple(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has had enough
        except click.UsageError as error:
            _echo_error_as_json(ctx, "input", error.format_message())
            raise
        except (WdroError, OSError) as error:
            kind, code = next((k, c) for of, k, c in _OUTCOMES if isinstance(error, of))
            message = str(error)
            if isinstance(error, OSError) and error.filename:
                message = f"{error.filename}: {error.strerror}."
            _echo_error_as_json(ctx, kind, message)
            click.echo("Error: " + "\n".join(map(printable, message.split("\n"))), err=True)
            ctx.exit(code)


def _echo_error_as_json(context: click.Context, kind: str, message: str) -> None:
    if context.meta.get(_JSON):
        echo_json({"error": {"kind": kind, "message": message}})
