"""`wdro assess`."""

from typing import Any

import click

from wdro_core.cli import _options as shared
from wdro_core.cli._options import job_keys, option

_PICKLES = (".pkl", ".pickle", ".joblib")


@click.command(
    epilog="The options from --encoding to --not-missing describe SAMPLE. For the population, "
    "write --population-encoding and so on."
)
@shared.sample
@option("--label", "COLUMN", "The true labels or values.", required=True)
@option("--model", "FILE", "A model saved by wdro fit.")
@option(
    "--pickle", "FILE", "A model saved by pickle or joblib. Loading runs its code: trust the file."
)
@option("--predictions", "COLUMN+", "The predictions, or one class's probabilities.")
@option(
    "--class",
    "LABEL+",
    "Each class, in the order of the probabilities; one column is the second's.",
    key="classes",
)
@option(
    "--metric", "NAME", "log-loss, brier, error-rate, accuracy, squared-error or absolute-error."
)
@option(
    "--feature",
    "COLUMN+",
    "A column that describes a row.",
    "the model's, or else all",
    key="features",
)
@option("--categorical", "COLUMN+", "A feature whose numbers are codes.")
@option("--weight", "COLUMN", "The rows' weights.")
@option("--cluster", "COLUMN", "Rows that are not independent, such as one patient's.")
@option(
    "--population", "FILE", "Rows of the population that the model will meet. They need no labels."
)
@option("--population-weight", "COLUMN", "The population table's own weights.")
@option("--shift-size", float, "The unseen shift to allow for.", "learnt")
@shared.report
@shared.min_rows
@shared.sample_reading
@shared.reading("population")
@shared.output
def assess(overwrite: bool, as_json: bool, **options: Any) -> None:
    """Say how a model will do elsewhere, and where it is weak.

    SAMPLE holds labelled rows that the model was not fitted on. Give one of --model, --pickle and
    --predictions.

    \b
    Examples:
      wdro assess held_out.csv --label churned --model model.json --report report.html
      wdro assess scored.csv --label churned --predictions score --population customers.csv
    """
    if sum(bool(options[name]) for name in ("model", "pickle", "predictions")) != 1:
        raise click.UsageError("Give exactly one of --model, --pickle and --predictions.")
    if (options["model"] or "").lower().endswith(_PICKLES):
        raise click.UsageError(
            "--model takes the JSON that wdro fit saves. Loading a pickle runs whatever code is in "
            "it, so pass it as --pickle, and only if you trust it."
        )
    from wdro_core.cli._execution import execute_assessment
    from wdro_core.config import AssessRequest

    shared_keys, own = job_keys(options)
    execute_assessment(AssessRequest.read(shared_keys | own), overwrite, as_json)
