"""`wdro assess`."""

from importlib import import_module
from typing import Any

import click

from wdro_core.cli import _options as shared
from wdro_core.cli._errors import command_line, echo_json
from wdro_core.cli._options import column, file, given, take_file
from wdro_core.cli._streams import chatter_to_stderr
from wdro_core.cli._text import plain, printable

_PICKLES = (".pkl", ".pickle", ".joblib")


@click.command(
    epilog="The options from --encoding to --not-missing describe SAMPLE. For the population, "
    "write --population-encoding and so on."
)
@click.argument("sample", type=click.Path())
@click.option("--label", metavar="COLUMN", required=True, help="The true labels or values.")
@file("--model", "A model saved by wdro fit.")
@file("--pickle", "A model saved by pickle or joblib. Loading runs its code: trust the file.")
@column("--predictions", "The predictions, or one class's probabilities.", multiple=True)
@click.option(
    "--class",
    "classes",
    metavar="LABEL",
    multiple=True,
    help="Each class, in the order of the probabilities; one column is the second's. Repeatable.",
)
@click.option(
    "--metric",
    metavar="NAME",
    help="log-loss, brier, error-rate, accuracy, squared-error or absolute-error.",
)
@click.option(
    "--feature",
    "features",
    metavar="COLUMN",
    multiple=True,
    help="A column that describes a row. Repeatable.  [default: the model's, or else all]",
)
@column("--categorical", "A feature whose numbers are codes.", multiple=True)
@column("--weight", "The rows' weights.")
@column("--cluster", "Rows that are not independent, such as one patient's.")
@file("--population", "Rows of the population that the model will meet. They need no labels.")
@column("--population-weight", "The population table's own weights.")
@click.option("--shift-size", type=float, help="The unseen shift to allow for.  [default: learnt]")
@shared.report
@shared.min_rows
@shared.reading()
@shared.reading("population-")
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
    from wdro_core.config import AssessRequest, run_assessment
    from wdro_core.outputs import check_outputs

    files = take_file(options, "sample") | take_file(options, "population", "population_")
    request = AssessRequest.read(files | given(options))
    outputs = [request.report] if request.report else []
    check_outputs(outputs, request.inputs, overwrite)
    if request.report:
        import_module("wdro_core.report")  # a missing extra should not wait for the work
    with chatter_to_stderr():
        assessment, notes = run_assessment(request)
        findings = assessment.to_dict()
        if request.report:
            _write_report(request, assessment, notes, overwrite)
    if as_json:
        findings["notes"] += notes
        echo_json(plain(findings | {"written": list(map(str, outputs))}))
        return
    ending = [*notes, *(f"Wrote {path}" for path in outputs)]
    lines = [*repr(assessment).split("\n"), *[""] * bool(ending), *ending]
    click.echo("\n".join(map(printable, lines)))


def _write_report(request: Any, assessment: Any, notes: list[str], overwrite: bool) -> None:
    from wdro_core.cli._provenance import provenance
    from wdro_core.outputs import check_outputs, staged
    from wdro_core.report import render_assessment

    page = render_assessment(
        assessment,
        title=request.title,
        notes=notes,
        min_rows=request.min_rows,
        recipe=command_line(),
        provenance=provenance(request.seed, request.inputs),
    )
    with staged([request.report]) as drafts:
        drafts[request.report].write_text(page, encoding="utf-8")
        check_outputs([request.report], request.inputs, overwrite)  # a file may have appeared
