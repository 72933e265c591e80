"""Reads a job from a TOML file or a mapping, and checks that its steps fit together."""

import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from wdro_core.config._job import JOB_VERSION, Job, Targeted
from wdro_core.config._schema import Place, read_section
from wdro_core.errors import InputError

MAX_JOB_BYTES = 1_000_000

# tomllib takes memory in the square of a dotted key's length.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){50}""")


def load_job(path: Path | str) -> Job:
    """Read a job file. Its paths are relative to its folder as named, without resolving links."""
    path = Path(path)
    with path.open("rb") as stream:
        content = stream.read(MAX_JOB_BYTES + 1)
    if len(content) > MAX_JOB_BYTES:
        raise InputError(
            f"{path} is larger than a job file may be ({MAX_JOB_BYTES:,} bytes). "
            "Keep long lists of targets in a sheet of their own."
        )
    try:
        text = content.decode("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return _checked(_parse_toml(text, str(path)), Place(path.parent, str(path), text), text)


def parse_job(document: Mapping[str, Any], recipe: str = "") -> Job:
    """Check a job given as a mapping, with paths relative to the working folder.

    Args:
        document: What a job file would hold.
        recipe: The command that reproduces the job, for the report.
    """
    return _checked(document, Place(), recipe)


def parse_value(text: str) -> Any:
    """Read an option's value as TOML, such as `0.1` or `[1, 2]`. A bare word needs no quotes."""
    if not text.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError):
            return tomllib.loads(f"value = {text}")["value"]
        return text
    return _parse_toml(f"value = {text}", repr(text[:60]))["value"]


def _parse_toml(text: str, origin: str) -> dict[str, Any]:
    try:
        if _ENDLESS_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply.") from None
    except ValueError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1].strip() if found else ""
        hint = ""
        if re.search("[“”‘’]", line):
            hint = ' Use straight quotes: ".'
        elif not line.replace("\t", "").isprintable():
            hint = " It holds an invisible character, such as a no-break space. Type it again."
        elif "\\" in line:
            hint = " Write a path with / and not with \\."
        elif "Invalid value" in str(error):
            hint = " Text needs quotes, and true and false are in small letters."
        shown = f" The line is {line[:100]!r}." if line else ""
        raise InputError(f"{origin} is not valid TOML: {error}.{shown}{hint}") from error


def _checked(document: Mapping[str, Any], place: Place, recipe: str) -> Job:
    version = document.get("version", JOB_VERSION)
    if isinstance(version, int) and version != JOB_VERSION:
        advice = " Upgrade wdro to run it." if version > JOB_VERSION else ""
        place.at("version").refuse(
            f"is {version}, and this wdro reads jobs of version {JOB_VERSION}.{advice}"
        )
    job = read_section(Job, document, place, recipe=recipe)
    _check_steps(job, place)
    for name, step in (("select", job.select), ("weigh", job.weigh)):
        if step:
            _check_targets(step, place.at(name))
    if job.estimate:
        _check_estimate(job, place.at("estimate"))
    if job.fit:
        _check_fit(job, place.at("fit"))
    return job


def _check_steps(job: Job, place: Place) -> None:
    uses_sample = job.select or job.weigh or job.fit
    if not (uses_sample or job.predict):
        place.refuse("has nothing to do. Add [weigh], [select], [fit] or [predict].")
    if uses_sample and not job.sample:
        place.refuse("needs the key 'sample', above its first [section].")
    for name in ("sample", "report"):
        if getattr(job, name) and not uses_sample:
            place.at(name).refuse("has no use without [weigh], [select] or [fit].")
    if job.title and not job.report:
        place.at("title").refuse(f"is the report's, so it needs {place.spell('report')}.")
    if job.predict and bool(job.predict.model) == bool(job.fit):
        place.at("predict").refuse("needs one model: either a [fit] step, or a file as 'model'.")


def _check_targets(step: Targeted, place: Place) -> None:
    matches = step.match or step.match_mean
    if step.population and not matches:
        place.at("population").refuse(f"needs a column to match: give {place.spell('match')}.")
    for name in ("match", "match_mean", "population_weight"):
        if getattr(step, name) and not step.population:
            place.at(name).refuse(f"needs {place.spell('population')}, the file to match.")
    if not (matches or step.targets):
        place.refuse(
            f"needs {place.spell('targets')}, or {place.spell('population')} "
            f"with {place.spell('match')}."
        )
    if any(len(match.column) != 1 for match in step.match_mean):
        place.at("match_mean").refuse("takes single columns.")


def _check_estimate(job: Job, place: Place) -> None:
    assert job.estimate
    step = job.estimate
    if not job.weigh:
        place.refuse("needs a [weigh] step.")
    if not (step.mean or step.total or step.proportion):
        wanted = ", ".join(map(place.spell, ("mean", "total", "proportion")))
        place.refuse(f"needs something to estimate: one of {wanted}.")
    if step.count is not None and step.replicates != "bootstrap":
        place.at("count").refuse("is the number of bootstrap replicates, and there are none.")
    if step.fay and not step.replicates:
        place.at("fay").refuse("belongs to replicates, and there are none.")
    if step.missing and not step.total:
        place.at("missing").refuse("says how a total treats gaps, and there is no total.")


def _check_fit(job: Job, place: Place) -> None:
    assert job.fit
    step = job.fit
    if job.weigh and step.weight:
        place.at("weight").refuse("cannot be given: the fit takes the weights of [weigh].")
    if step.cv_groups and step.parameters.get("rho") != "cv":
        place.at("cv_groups").refuse(f'needs {place.spell("rho")} to be "cv".')
    if step.model in ("portfolio", "newsvendor"):
        for name in ("label", "categorical"):
            if getattr(step, name):
                place.at(name).refuse(f"has no meaning for the {step.model} model.")
    elif not step.label:
        place.refuse(f"needs {place.spell('label')}, the column to predict.")
    if not (step.features or step.categorical):
        place.refuse(f"needs {place.spell('features')}, the columns to learn from.")
