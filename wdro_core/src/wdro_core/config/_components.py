"""Which plugins a job used."""

from collections.abc import Mapping

from wdro_core.config._job import Job, Weigh
from wdro_core.config._outcome import Outcome
from wdro_core.registry import Source, source_of


def components_used(job: Job, outcome: Outcome) -> list[Source]:
    """List the losses, regularizer, sampler and cost behind an outcome, defaults included."""
    results = (outcome.selection, *(result for _, result in outcome.steps))
    specs: list[tuple[str, object]] = [
        ("losses", loss) for result in results for _, loss in getattr(result, "losses", ())
    ]
    for each in job.steps:
        own = each.regularizer if isinstance(each, Weigh) else each.call.given.get("regularizer")
        specs.append(("regularizers", own))
    if outcome.fitted:
        parameters = outcome.fitted.model.get_params()
        specs += [(f"{kind}s", parameters.get(kind)) for kind in ("sampler", "cost")]
        specs.append(("regularizers", parameters.get("divergence")))
    names = dict.fromkeys(
        (kind, spec["name"] if isinstance(spec, Mapping) else spec) for kind, spec in specs if spec
    )
    return [source_of(kind, str(name)) for kind, name in names]
