"""Runs a job from the command line: guards its outputs, writes them all at once, and reports."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from wdro_core.cli._errors import echo_json
from wdro_core.cli._progress import progress_bar
from wdro_core.cli._provenance import provenance
from wdro_core.cli._streams import chatter_to_stderr
from wdro_core.cli._summary import summary_of
from wdro_core.cli._summary_text import summary_text
from wdro_core.config import Estimated, Job, Outcome, components_used, run_job
from wdro_core.errors import InputError
from wdro_core.extras import needs_extra
from wdro_core.files import FileColumns
from wdro_core.outputs import check_outputs, staged

_SECONDS_TO_CONNECT = 10


def execute(job: Job, overwrite: bool, as_json: bool, scheduler: str | None = None) -> None:
    check_outputs(job.outputs, job.inputs, overwrite, job.output_folders)
    if job.report:
        import_module("wdro_core.report")  # a missing extra should not wait for the solve
    with chatter_to_stderr(), _connected(scheduler, job), progress_bar() as progress:
        outcome = run_job(job, progress)
        progress("Writing", 0.9)
        summary = summary_of(job, outcome)
        text = "" if as_json else summary_text(job, summary, outcome)
        with staged(job.outputs) as drafts:
            for path, write in outcome.writers.items():
                write(drafts[path])
            if job.report:
                drafts[job.report].write_text(_report(job, outcome), encoding="utf-8")
            # Something may have appeared at those places while the job ran.
            check_outputs(job.outputs, job.inputs, overwrite, job.output_folders)
    if as_json:
        echo_json(summary)
    else:
        click.echo(text)


@contextmanager
def _connected(scheduler: str | None, job: Job) -> Iterator[None]:
    if scheduler is None:
        yield
        return
    if not (job.sample and job.sample.path.is_dir()):
        raise InputError("--scheduler needs a sample that is a folder of Parquet files.")
    with needs_extra("dask", "--scheduler"):
        from distributed import Client
    try:
        client = Client(scheduler, timeout=_SECONDS_TO_CONNECT)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler}: {error}") from error
    with client:
        yield


def _report(job: Job, outcome: Outcome) -> str:
    from wdro_core.report import render_report

    tables: dict[str, dict[str, Any]] = {"result": {}, "population": {}, "p_value": {}}
    percentages = []
    for each in outcome.estimates:
        first = each.title[:1].upper() + each.title[1:]
        first += ", in points" * (each.percent and each.kind == "differences")
        first += f" ({question})" if (question := _question(each, outcome)) else ""
        again = (f"{first} ({number})" for number in itertools.count(2))
        title = next(t for t in itertools.chain([first], again) if t not in tables["result"])
        percentages += [title] * each.percent
        for name, table in tables.items():
            values = {each.label(found): getattr(found, name) for found in each.findings}
            known = {label: value for label, value in values.items() if value is not None}
            table[title] = known.get("", known)
    fitted = outcome.fitted
    return render_report(
        title=job.title,
        weighting=[*(result for _, result in outcome.steps[:-1]), outcome.sample],
        balance_on=outcome.balance_on,
        selection=outcome.selection,
        estimates=tables["result"],
        population=tables["population"],
        known_as="Reference" if outcome.has_reference else "Population",
        p_values=tables["p_value"],
        percentages=percentages,
        design=outcome.design,
        bounds=outcome.bounds,
        sensitivities=outcome.sensitivities,
        model=fitted and fitted.model,
        curve=fitted.curve if fitted else None,
        tables=outcome.tables,
        min_rows=job.min_rows,
        withhold=job.withhold,
        notes=outcome.notes,
        recipe=job.recipe,
        provenance=_provenance(job, outcome),
    )


def _question(estimated: Estimated, outcome: Outcome) -> str | None:
    """An SPSS or Stata file's wording of the column, for a reader who does not know its name."""
    column, table = next(iter(estimated.arguments.values()), None), outcome.sample.table
    return (
        table.title(column) if isinstance(table, FileColumns) and isinstance(column, str) else None
    )


def _provenance(job: Job, outcome: Outcome) -> dict[str, str]:
    facts = {}
    for source in components_used(job, outcome):
        origin = f"{source.package} {source.version}" if source.package else "registered in Python"
        facts[f"{source.kind.singular.capitalize()} {source.name}"] = origin
    return provenance(job.seed, job.inputs, facts)
