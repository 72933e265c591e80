"""The commands that do the work. Each one states a job, and all jobs run the same way."""

from pathlib import Path
from typing import Any

import click

from wdro_core.cli import _estimate_options as estimating
from wdro_core.cli import _options as shared
from wdro_core.cli._derived import EstimatingCommand, WeighingCommand, steps
from wdro_core.cli._errors import command_line
from wdro_core.cli._options import column, file, given, take_file, take_job, take_targets

_OF_ANY_STEP = {"base_weight", "balance_on", "out", "weight_column", "replace_column"}


def _execute(document: dict[str, Any], **how: Any) -> None:
    from wdro_core.cli._execution import execute
    from wdro_core.config import parse_job

    execute(parse_job(document, command_line()), **how)


@click.command()
@click.argument("job", type=click.Path(dir_okay=False, path_type=Path))
@shared.scheduler
@shared.output
def run(job: Path, **how: Any) -> None:
    """Run a job file: select, weigh, estimate, tabulate, fit, predict and report.

    Paths in the job are relative to the job file.

    \b
    Example:
      wdro example schools
      wdro run schools/job.toml
    """
    from wdro_core.cli._execution import execute
    from wdro_core.config import load_job

    execute(load_job(job), **how)


@click.command(cls=WeighingCommand, epilog=shared.OTHER_FILES)
@click.argument("sample", type=click.Path())
@shared.targets
@estimating.reference
@file("--like", "A table of the population, to choose the targets from.")
@column("--like-counts", "How many each of its rows stands for. For a sample, --like-weight.")
@shared.entries("--columns", text="With --like, a column to use.  [default: all that are shared]")
@column("--exclude", "With --like, a shared column to leave out.", multiple=True)
@estimating.other_file("like-")
@column("--base-weight", "The design weights to start from.")
@shared.regularizer
@click.option("--lam", type=float, help="The regularizer's strength against soft targets.")
@shared.ratio_bounds
@click.option("--weight-bounds", type=(float, float), metavar="LOW HIGH", help="Limit the weights.")
@click.option("--allow-negative", is_flag=True, help="Allow negative weights.")
@column("--same-within", "Rows of one household, or the like, share a weight.", multiple=True)
@column("--by", "Weigh each group to its own targets.")
@click.option(
    "--on-infeasible",
    type=click.Choice(["raise", "nearest"]),
    help="Stop at targets that cannot be met, or meet the nearest that can.  [default: raise]",
)
@click.option("--collapse", type=int, metavar="ROWS", help="Merge levels with fewer rows.")
@click.option("--normalize", is_flag=True, help="Scale the weights to a mean of 1.")
@shared.balance_on
@estimating.estimates("--estimate-by")
@file("--out", "Write the sample with its weights. A folder, if SAMPLE is one.")
@shared.weight_column
@shared.replace_column
@shared.report
@shared.withholding
@shared.reading()
@shared.scheduler
@shared.output
def weigh(scheduler: str | None, overwrite: bool, as_json: bool, **options: Any) -> None:
    """Find weights that make a sample match its targets.

    SAMPLE is a CSV, TSV, Parquet, xlsx, SPSS or Stata file, or a folder of Parquet files.

    It also takes --mean, --total, --proportion and every other statistic and step that
    `wdro estimate --help` lists, and --bounds COLUMN and --sensitivity COLUMN.

    \b
    Give the design of a file that is itself a sample:
      --population FILE  --population-weight, --population-cluster and so on
      --like FILE        --like-weight, --like-cluster and so on
      --propensity FILE  --reference-weight, --reference-cluster and so on

    \b
    Examples:
      wdro weigh sample.csv --targets targets.csv --base-weight pw --out weighted.csv
      wdro weigh sample.csv --population census.csv --match sex --match region \\
          --mean income --report report.html
      wdro weigh sample.csv --like census.csv --exclude income --out weighted.csv
    """
    job = take_job(options) | estimating.take_estimates(options, weighed=True)
    reference = estimating.take_design(options, "population_")
    step = take_targets(options) | estimating.take_other_file(options, "like") | given(options)
    step |= {"population_design": reference} if reference else {}
    if (taken := [name for name in steps() if name in job]) and step.keys() <= _OF_ANY_STEP:
        job["design"] |= given({"weight": step.pop("base_weight", None)})
        job[taken[-1]][0] |= step  # there is nothing to weigh to after it
    else:
        job["weigh"] = step
    _execute(job, scheduler=scheduler, overwrite=overwrite, as_json=as_json)


@click.command(cls=EstimatingCommand)
@click.argument("sample", type=click.Path())
@column("--weight", "The rows' weights.")
@estimating.estimates("--by", "--estimate-by")
@click.option("--weight-column", metavar="NAME", help="The name of weights that a step makes.")
@shared.replace_column
@shared.report
@shared.withholding
@shared.reading()
@shared.scheduler
@shared.output
def estimate(
    weight: str | None, scheduler: str | None, overwrite: bool, as_json: bool, **options: Any
) -> None:
    """Estimate from a file that already has weights.

    Each statistic can be repeated. Join several columns with commas. A condition, such as
    'bmi>=30', sex=F or 'has income', can stand for a column of yes and no. The design of the
    file of --propensity is given by --reference-weight, --reference-cluster and so on.

    \b
    Examples:
      wdro estimate nhanes.csv --weight WTMEC2YR --cluster SDMVPSU --strata SDMVSTRA \\
          --mean BMXBMI --by RIAGENDR --differences
      wdro estimate acs.csv --weight PWGTP --replicate-pattern 'PWGTP#' \\
          --replicate-method sdr --quantile PINCP --regress PINCP AGEP,SEX
    """
    job = take_job(options) | estimating.take_estimates(options, weighed=False)
    job["design"] |= given({"weight": weight})
    if naming := given(options):
        if not (taken := [name for name in steps() if name in job]):
            raise click.UsageError("There are no new weights to name, without a step.")
        job[taken[-1]][0] |= naming
    _execute(job, scheduler=scheduler, overwrite=overwrite, as_json=as_json)


@click.command()
@click.argument("sample", type=click.Path())
@column("--weight", "The rows' weights.")
@shared.entries(
    "--question", "--questions", "questions", text="A column, or a pattern such as 'q*'."
)
@shared.entries("--banner", text="A column to break each question down by.")
@estimating.where
@estimating.precision
@click.option("--min-base", type=int, help="Smaller bases are marked, untested.  [default: 30]")
@click.option(
    "--correction",
    type=click.Choice(["none", "holm"]),
    help="Allow for all the pairs in a line of a banner variable.  [default: none]",
)
@shared.withholding
@estimating.design()
@shared.reading("coefficients-")
@click.option(
    "--out", type=click.Path(), metavar="FILE", multiple=True, help="An .xlsx or .csv. Repeatable."
)
@click.option("--decimals", type=int, help="Of the workbook's percentages.  [default: 0]")
@shared.report
@shared.reading()
@shared.output
def tables(weight: str | None, overwrite: bool, as_json: bool, **options: Any) -> None:
    """Make toplines and crosstabs from a file that has weights.

    Without --question, every column with value labels or 2 to 12 levels is one. A question or a
    banner variable may be a TOML table, for bands, merged levels, nets and sets of columns.

    \b
    Examples:
      wdro tables poll.sav --weight weight --question 'q*' --banner sex --out tables.xlsx
      wdro tables poll.sav --question '{column="q1", nets={Agree=[1, 2]}}' \\
          --banner '{column="age", bands=["18-44", "45+"]}'
    """
    job = take_job(options)
    job["design"] = estimating.take_own_design(options) | given({"weight": weight})
    _execute(job | {"tables": given(options)}, overwrite=overwrite, as_json=as_json)


@click.command(cls=WeighingCommand)
@click.argument("sample", type=click.Path())
@click.option("--treatment", metavar="COLUMN", required=True, help="Each row's group, of two.")
@click.option("--treated", metavar="LEVEL", help="The treated's level, unless 1, true or yes.")
@click.option(
    "--columns",
    metavar="A,B,...",
    multiple=True,
    required=True,
    help="The columns to balance. Repeatable.",
)
@column("--categorical", "One of them whose numbers are codes.", multiple=True)
@click.option(
    "--estimand",
    type=click.Choice(["ATT", "ATC", "ATE"], case_sensitive=False),
    help="The effect is on the treated, the controls or everyone.  [default: ATT]",
)
@shared.entries("--effect", text="An outcome. A share is a condition, such as status=employed.")
@column("--weight", "The design weights to start from.")
@shared.regularizer
@shared.ratio_bounds
@shared.balance_on
@estimating.estimates("--by", "--estimate-by")
@file("--out", "Write the sample with its weights.")
@shared.weight_column
@shared.replace_column
@shared.report
@shared.withholding
@shared.reading()
@shared.output
def balance(weight: str | None, overwrite: bool, as_json: bool, **options: Any) -> None:
    """Weigh two groups to look alike, and estimate an effect.

    It also takes the statistics and steps that `wdro estimate --help` lists, and --bounds OUTCOME
    and --sensitivity OUTCOME, which are about the effect.

    \b
    Example:
      wdro balance lalonde.csv --treatment treat --columns age,educ,race,re74,re75 \\
          --effect re78 --report report.html
    """
    job = take_job(options) | estimating.take_estimates(options, weighed=True)
    job["design"] |= given({"weight": weight, "fpc": job.get("estimate", {}).pop("fpc", None)})
    if not job.get("estimate"):
        job.pop("estimate", None)
    _execute(job | {"balance": given(options)}, overwrite=overwrite, as_json=as_json)


@click.command(epilog=shared.OTHER_FILES)
@click.argument("sample", type=click.Path())
@click.option("-k", "--k", type=int, required=True, help="How many rows to select.")
@shared.targets
@file("--out", "Write the selected rows.")
@shared.report
@shared.withholding
@shared.reading()
@shared.output
def select(overwrite: bool, as_json: bool, **options: Any) -> None:
    """Select k rows that together match the targets.

    \b
    Example:
      wdro select volunteers.csv -k 100 --targets targets.csv --out panel.csv
    """
    job = take_job(options)
    job["select"] = take_targets(options) | given(options)
    _execute(job, overwrite=overwrite, as_json=as_json)


@click.command()
@click.argument("sample", type=click.Path())
@click.option(
    "--model",
    metavar="NAME",
    help="logistic, svc, linear, quantile, portfolio, newsvendor, boosted-classifier, "
    "boosted-regressor, lightgbm-classifier or lightgbm-regressor.  [default: logistic]",
)
@column("--label", "The column to predict.")
@click.option(
    "--feature",
    "--features",
    "features",
    metavar="COLUMN",
    multiple=True,
    help="A column to learn from. Repeatable.",
)
@column("--categorical", "A feature whose numbers are codes.", multiple=True)
@column("--weight", "The rows' weights, such as those from wdro weigh.")
@shared.value("--rho", "The radius, or auto, or cv to cross-validate it.  [default: auto]")
@column("--cv-groups", "With --rho cv, hold out each of this column's groups in turn.")
@shared.component("--divergence", "Reweigh the rows within a regularizer, such as worst-group.")
@click.option("--divergence-radius", type=float, help="The bound on the divergence, if it has one.")
@click.option(
    "--group",
    "--groups",
    "groups",
    metavar="COLUMN",
    multiple=True,
    help="Let only the shares of this column's groups change. Repeatable.",
)
@click.option("--label-cost", type=float, help="The price of changing a label. Fixed unless given.")
@click.option("--category-cost", type=float, help="The price of changing a category.")
@click.option("--epsilon", type=float, help="The Sinkhorn smoothing.")
@shared.component("--cost", "A cost plugin, as NAME or '{name=\"NAME\", ...}'.")
@shared.component("--sampler", "A sampler plugin, likewise.")
@click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="Any other parameter of the model.",
)
@file("--out", "Save the model, as JSON.")
@shared.report
@shared.reading()
@shared.output
def fit(settings: tuple[str, ...], overwrite: bool, as_json: bool, **options: Any) -> None:
    """Train a model against the worst distribution near the sample.

    \b
    Example:
      wdro fit weighted.csv --label churned --feature age --feature plan \\
          --weight weight --rho 0.1 --out model.json
    """
    from wdro_core.config import parse_value

    job = take_job(options)
    job["fit"] = given(options)
    for setting in settings:
        name, equals, value = setting.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or name in job["fit"]:
            raise click.UsageError(f"--set takes KEY=VALUE, once for each key, not {setting!r}.")
        job["fit"][name] = parse_value(value)
    _execute(job, overwrite=overwrite, as_json=as_json)


@click.command()
@click.argument("model", type=click.Path())
@click.argument("data", type=click.Path())
@file("--out", "Write DATA with its predictions.", required=True)
@click.option(
    "--prediction-column", metavar="NAME", help="The new column's name.  [default: prediction]"
)
@shared.replace_column
@shared.reading()
@shared.output
def predict(overwrite: bool, as_json: bool, **options: Any) -> None:
    """Add a saved model's predictions to a table.

    \b
    Example:
      wdro predict model.json customers.csv --out scored.csv
    """
    step = take_file(options, "data") | given(options)
    _execute({"predict": step}, overwrite=overwrite, as_json=as_json)
