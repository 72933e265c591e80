"""Options that several commands share, and how they become the keys of a job."""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import click

from wdro_core.cli._errors import json_option

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

_TOML_ENTRY = re.compile(r"""\s*(\{.*=|\[\s*["'])""", re.S)  # a column may be called [Q1]

_FILE_OPTIONS = {
    "encoding": ("NAME", "The file's encoding, if not UTF-8, UTF-16 or cp1252."),
    "separator": ("CHAR", "The character between cells, if it is not found."),
    "quote": ("MARK", 'none if quotes are ordinary characters; " to trust them all.'),
    "decimal": ("MARK", "The decimal mark, . or , where 4,421 can be read both ways."),
    "sheet": ("NAME", "The worksheet, if several fit."),
    "missing": ("[COLUMN=]CELL", "A cell that means no value, such as -99. Repeatable."),
    "not_missing": ("[COLUMN=]CELL", "A word such as NA that is a level. Repeatable."),
}

OTHER_FILES = (
    "The options from --encoding to --not-missing describe SAMPLE. For the other files, write "
    "--targets-encoding, --population-decimal and so on."
)


def stacked(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def column(name: str, text: str, multiple: bool = False) -> Decorator:
    text += " Repeatable." * multiple
    return click.option(name, metavar="COLUMN", multiple=multiple, help=text)


def entries(*names: str, text: str) -> Decorator:
    """Columns, each of which may be a TOML table or list that says more."""

    def parsed(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> tuple[Any, ...]:
        from wdro_core.config import parse_value

        return tuple(parse_value(x) if _TOML_ENTRY.match(x) else x for x in texts)

    text += " Repeatable."
    return click.option(*names, metavar="COLUMN", multiple=True, callback=parsed, help=text)


def file(name: str, text: str, required: bool = False) -> Decorator:
    return click.option(name, type=click.Path(), metavar="FILE", required=required, help=text)


def component(name: str, text: str) -> Decorator:
    return click.option(name, metavar="NAME", callback=_parsed, help=text)


def value(name: str, text: str) -> Decorator:
    return click.option(name, metavar="VALUE", callback=_parsed, help=text)


def _parsed(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    from wdro_core.config import parse_value

    return parse_value(text)


def reading(prefix: str = "") -> Decorator:
    """How to read a file. Only the sample's options are listed in the help."""
    return stacked(
        *(
            click.option(
                f"--{prefix}{name}".replace("_", "-"),
                metavar=metavar,
                multiple=name.endswith("missing"),
                help=text,
                hidden=bool(prefix),
            )
            for name, (metavar, text) in _FILE_OPTIONS.items()
        )
    )


targets = stacked(
    click.option(
        "--targets",
        type=click.Path(),
        metavar="FILE",
        multiple=True,
        help="A sheet with the columns column, level, and total, share or mean. Repeatable.",
    ),
    file("--population", "A table of the population, to take targets from."),
    entries("--match", text="Match this column's levels, or an interaction A:B."),
    entries("--match-mean", text="Match this column's mean."),
    column("--population-weight", "The population table's own weights."),
    click.option("--population-size", type=float, help="Needed only if no totals imply it."),
    component("--loss", "The loss of targets that name none, as NAME or '{name=\"NAME\", ...}'."),
    reading("targets-"),
    reading("population-"),
)
report = stacked(
    file("--report", "Write a self-contained HTML report."),
    click.option("--title", help="The report's title."),
    click.option("--seed", type=int, help="The seed of anything random.  [default: 0]"),
)
min_rows = click.option(
    "--min-rows",
    type=int,
    help="Reports and tables withhold figures that rest on fewer rows. 0 shows all.  [default: 5]",
)
withholding = stacked(
    min_rows,
    click.option(
        "--withhold",
        type=click.Choice(["cells", "bases"]),
        help="Whether those are a share's own rows too, or only its base's.  [default: cells]",
    ),
)
regularizer = component(
    "--regularizer", "The distance: kl (raking), chi-square, logit.  [default: kl]"
)
ratio_bounds = click.option(
    "--ratio-bounds", type=(float, float), metavar="LOW HIGH", help="Limit weight / base."
)
balance_on = column("--balance-on", "Show this column's balance too.", multiple=True)
weight_column = click.option(
    "--weight-column", metavar="NAME", help="The new weights' name.  [default: weight]"
)
replace_column = click.option(
    "--replace-column", is_flag=True, help="Replace a column that has the new one's name."
)
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="A Dask scheduler, for a Parquet folder."
)
output = stacked(
    click.option("--overwrite", is_flag=True, help="Replace output files that exist."), json_option
)


def take(options: dict[str, Any], *names: str, prefix: str = "") -> dict[str, Any]:
    """Remove some options, and return those of them that were given."""
    return given({name: options.pop(prefix + name) for name in names})


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in options.items()
        if value is not None and value is not False and value != ()
    }


def take_file(options: dict[str, Any], name: str, prefix: str = "") -> dict[str, Any]:
    """Remove a file's path and reading options, and return them as a job's key."""
    paths, settings = options.pop(name), take(options, *_FILE_OPTIONS, prefix=prefix)
    if isinstance(paths, str):
        return {name: {"path": paths, **settings}}
    if settings and not paths:
        option = next(iter(settings)).replace("_", "-")
        raise click.UsageError(f"--{name}-{option} needs --{name}.")
    return {name: [{"path": path, **settings} for path in paths]} if paths else {}


def take_job(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that become a job's top-level keys."""
    keys = options.keys() & {"report", "title", "seed", "min_rows", "withhold"}
    return take_file(options, "sample") | take(options, *keys)


def take_targets(options: dict[str, Any]) -> dict[str, Any]:
    return take_file(options, "targets", "targets_") | take_file(
        options, "population", "population_"
    )
