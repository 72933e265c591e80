"""The options for a sample's design and its estimates, and how they become sections of a job."""

from contextlib import suppress
from typing import Any

import click

from wdro_core.cli._derived import pairs, statistics, steps, take_calls
from wdro_core.cli._options import Decorator, file, reading, stacked, take, take_file

_DESIGN: dict[str, dict[str, Any]] = {
    "cluster": {"multiple": True, "help": "The first-stage sampling units. Repeatable."},
    "strata": {"multiple": True, "help": "The strata. Repeatable."},
    "fpc": {"help": "Each stratum's sampling units in the population."},
    "lonely": {
        "metavar": "RULE",
        "help": "For a stratum with one unit: adjust, average or certainty.  [default: fail]",
    },
    "later_stage": {
        "metavar": "KEY=COLUMN,...",
        "multiple": True,
        "help": "A further stage, as cluster=snum,fpc=fpc2. Repeatable.",
    },
    "replicate_pattern": {"metavar": "NAME#", "help": "The file's replicate weights, as PWGTP#."},
    "replicate_columns": {"metavar": "A,B,...", "multiple": True, "help": "Or their names."},
    "replicate_method": {"metavar": "NAME", "help": "brr, fay, jackknife, jk2, bootstrap or sdr."},
    "replicate_fay": {"metavar": "NUMBER", "type": float, "help": "The factor of the method fay."},
    "replicate_coefficients": {
        "metavar": "FILE",
        "help": "A table of each replicate's column and coefficient; or one number for all.",
    },
    "replicate_multipliers": {"is_flag": True, "help": "The replicates are factors on the weight."},
    "replicate_degrees_of_freedom": {
        "metavar": "NUMBER",
        "type": int,
        "help": "[default: their rank, less 1]",
    },
}
_OF_A_COLUMN: dict[str, Any] = {"metavar": "COLUMN"}
_OF_REPLICATES = [name.removeprefix("replicate_") for name in _DESIGN if "replicate_" in name]


def design(prefix: str = "") -> Decorator:
    """How a sample was drawn. Only the sample's own options are listed in the help."""
    return stacked(
        *(
            click.option(
                f"--{prefix}{name}".replace("_", "-"),
                hidden=bool(prefix),
                **_OF_A_COLUMN | settings,
            )
            for name, settings in _DESIGN.items()
        )
    )


where = click.option(
    "--where",
    metavar="CONDITION",
    multiple=True,
    help="Use only the rows where sex=F, 'age>=18' or the like. Repeatable.",
)
precision = stacked(
    click.option("--confidence", type=float, help="The intervals' level.  [default: 0.95]"),
    click.option(
        "--variance",
        type=click.Choice(["adjusted", "classic"]),
        help="Correct standard errors for leverage, or give R's.  [default: adjusted]",
    ),
)


def other_file(prefix: str) -> Decorator:
    """How a file to compare with was drawn, and how to read it."""
    return stacked(click.option(f"--{prefix}weight", hidden=True), design(prefix), reading(prefix))


def estimates(*by: str) -> Decorator:
    return stacked(
        click.option(
            *by,
            "estimate_by",
            metavar="COLUMN",
            multiple=True,
            help="Estimate within this column's groups, or those of A,B. Repeatable.",
        ),
        where,
        click.option("--differences", is_flag=True, help="Compare each pair of groups."),
        click.option(
            "--versus", metavar="GROUP", multiple=True, help="Compare each group with this one."
        ),
        click.option("--exp", is_flag=True, help="Show coefficients as odds or rate ratios."),
        precision,
        click.option(
            "--benchmarks",
            type=click.Path(),
            metavar="FILE",
            multiple=True,
            help="A sheet of known figures that were not weighed on, for the shift intervals.",
        ),
        click.option("--shift-size", type=float, help="Or the size of the shift, such as 0.1."),
        click.option(
            "--replicates",
            type=click.Choice(["jackknife", "bootstrap"]),
            help="Make replicate weights, and take the standard errors from them.",
        ),
        click.option("--count", type=int, help="How many bootstrap replicates.  [default: 500]"),
        click.option("--fay", type=float, help="The share of its weight a dropped unit keeps."),
        file("--replicates-out", "Write the sample with its weights and their replicates."),
        click.option("--replicate-prefix", metavar="NAME", help="[default: replicate_]"),
        design(),
        reading("benchmarks-"),
        reading("coefficients-"),
        other_file("reference-"),
    )


reference = stacked(
    click.option(
        "--weight-is",
        type=click.Choice(["counts", "sample"]),
        help="Whether the population table holds counts, or is a sample with its own error.",
    ),
    design("population-"),
)


def take_design(options: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    section = take(options, "cluster", "strata", "fpc", "lonely", prefix=prefix)
    if stages := options.pop(f"{prefix}later_stage"):
        flag = f"--{prefix}later-stage".replace("_", "-")
        section["later_stages"] = [pairs(stage.split(","), flag) for stage in stages]
    if replicates := take(options, *_OF_REPLICATES, prefix=f"{prefix}replicate_"):
        section["replicates"] = replicates
    if "coefficients" in replicates:
        with suppress(ValueError):  # or else it is a file's name
            replicates["coefficients"] = float(replicates["coefficients"])
    return section


def take_other_file(options: dict[str, Any], name: str) -> dict[str, Any]:
    """Remove the options of `other_file`, and return the keys NAME and NAME_design."""
    section = take(options, "weight", prefix=f"{name}_") | take_design(options, f"{name}_")
    if section and not options[name]:
        raise click.UsageError(f"The options that begin with --{name}- need that file.")
    return take_file(options, name, f"{name}_") | ({f"{name}_design": section} if section else {})


def take_own_design(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the options of the sample's design, and those of its file of coefficients."""
    section = take_design(options)
    replicates = section.get("replicates", {})
    path = replicates.get("coefficients")
    options["coefficients"] = path if isinstance(path, str) else None
    replicates |= take_file(options, "coefficients", "coefficients_")
    return section


def take_estimates(options: dict[str, Any], weighed: bool) -> dict[str, Any]:
    """Remove the options that become [design], the steps before any weighing, and [estimate]."""
    section = take_own_design(options)
    estimate: dict[str, Any] = take_calls(options, statistics(weighed))
    estimate |= take(options, "by", prefix="estimate_")
    estimate |= take(options, "where", "differences", "versus", "exp", "confidence", "variance")
    estimate |= take(options, "replicates", "count", "fay", "replicates_out", "replicate_prefix")
    estimate |= take(options, "shift_size") | take_file(options, "benchmarks", "benchmarks_")
    if weighed and "fpc" in section and "later_stages" not in section:
        # Given for the standard errors, it implies no base weights.
        estimate["fpc"] = section.pop("fpc")
    calls = take_calls(options, steps())
    compares = next((each[0] for each in calls.values() if "reference" in each[0]), {})
    options["reference"] = compares.get("reference")
    compares |= take_other_file(options, "reference")
    job = {"design": section, **calls}
    return job | ({"estimate": estimate} if estimate or section or not weighed else {})
