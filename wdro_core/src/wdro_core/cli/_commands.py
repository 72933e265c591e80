"""The commands that do the work. Each one states a job, and all jobs run the same way."""

from pathlib import Path
from typing import Any

import click

from wdro_core.cli import _estimate_options as estimating
from wdro_core.cli import _options as shared
from wdro_core.cli._derived import EstimatingCommand, WeighingCommand, steps
from wdro_core.cli._errors import command_line
from wdro_core.cli._options import column, file, given, take_file, take_job, take_targets


def _execute(document: dict[str, Any], **how: Any) -> None:
    from wdro_core.cli._execution import execute
    from wdro_core.config import parse_job

    execute(parse_job(document, command_line()), **how)


@click.command()
@click.argument("job", type=click.Path(dir_okay=False, path_type=Path))
@shared.scheduler
@shared.output
def run(job: Path, **how: Any) -> None:
    """Run a job file: select, weigh, estimate, fit, predict and report.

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
@column("--base-weight", "The design weights to start from.")
@shared.component("--regularizer", "The distance: kl (raking), chi-square, logit.  [default: kl]")
@click.option("--lam", type=float, help="The regularizer's strength against soft targets.")
@click.option(
    "--ratio-bounds", type=(float, float), metavar="LOW HIGH", help="Limit weight / base."
)
@click.option("--weight-bounds", type=(float, float), metavar="LOW HIGH", help="Limit the weights.")
@click.option("--allow-negative", is_flag=True, help="Allow negative weights.")
@column("--same-within", "Rows of one household, or the like, share a weight.", multiple=True)
@column("--by", "Weigh each group to its own targets.")
@click.option(
    "--on-infeasible",
    type=click.Choice(["raise", "nearest"]),
    help="Stop at targets that cannot be met, or meet the nearest that can.  [default: raise]",
)
@estimating.estimates("--estimate-by")
@file("--out", "Write the sample with its weights. A folder, if SAMPLE is one.")
@click.option("--weight-column", metavar="NAME", help="The new column's name.  [default: weight]")
@shared.replace_column
@shared.report
@shared.reading()
@shared.scheduler
@shared.output
def weigh(scheduler: str | None, overwrite: bool, as_json: bool, **options: Any) -> None:
    """Find weights that make a sample match its targets.

    SAMPLE is a CSV, TSV, Parquet, xlsx, SPSS or Stata file, or a folder of Parquet files.

    It also takes --mean, --total, --proportion and every other statistic and step that
    `wdro estimate --help` lists, and --bounds COLUMN and --sensitivity COLUMN. For a population
    that is a sample, write --population-cluster, --population-strata and so on.

    \b
    Examples:
      wdro weigh sample.csv --targets targets.csv --base-weight pw --out weighted.csv
      wdro weigh sample.csv --population census.csv --match sex --match region \\
          --mean income --report report.html
    """
    job = take_job(options) | estimating.take_estimates(options, weighed=True)
    reference = estimating.take_design(options, "population_")
    job["weigh"] = take_targets(options) | given(options)
    job["weigh"] |= {"population_design": reference} if reference else {}
    _execute(job, scheduler=scheduler, overwrite=overwrite, as_json=as_json)


@click.command(cls=EstimatingCommand)
@click.argument("sample", type=click.Path())
@column("--weight", "The rows' weights.")
@estimating.estimates("--by", "--estimate-by")
@click.option("--weight-column", metavar="NAME", help="The name of weights that a step makes.")
@shared.replace_column
@shared.report
@shared.reading()
@shared.scheduler
@shared.output
def estimate(
    weight: str | None, scheduler: str | None, overwrite: bool, as_json: bool, **options: Any
) -> None:
    """Estimate from a file that already has weights.

    Each statistic can be repeated. Join several columns with commas. A condition, such as
    'bmi>=30', sex=F or 'has income', can stand for a column of yes and no.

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


@click.command(epilog=shared.OTHER_FILES)
@click.argument("sample", type=click.Path())
@click.option("-k", "--k", type=int, required=True, help="How many rows to select.")
@shared.targets
@file("--out", "Write the selected rows.")
@shared.report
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
