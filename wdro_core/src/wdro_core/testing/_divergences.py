"""Rules for a regularizer's use as a divergence."""

import numpy as np

from wdro_core.convex import Divergence, is_convex
from wdro_core.registry import has_hooks
from wdro_core.testing._subject import (
    DERIVED,
    NotApplicable,
    Subject,
    require,
)
from wdro_core.testing._trials import SHARES, show

_RIVALS, _BISECTIONS = 40, 30
_ABOVE_THE_PRIOR = 0.05  # the radius tried, beyond the prior's own value
_INWARD = 1e-7  # takes the worst weights off the edge of the domain
_NEAREST = 0.01  # how far the nearest rival is aimed from them


def works_as_a_divergence(subject: Subject) -> None:
    component = subject.make_with("value")
    if not is_convex(component):
        raise NotApplicable("it is not convex")
    prior = np.asarray(subject.parameters.get("prior", SHARES), dtype=np.float64)
    prior = prior / prior.sum()
    radius = float(component.value(prior)) + _ABOVE_THE_PRIOR
    if not np.isfinite(radius) or not prior.all():
        raise NotApplicable("it does not allow the prior")
    divergence = Divergence.checked(component, None if has_hooks(component, "interval") else radius)
    random = np.random.default_rng(0)
    losses = random.exponential(size=len(prior))
    worst = divergence.around(prior, np.arange(len(prior))).worst(losses)
    found = f"for the losses {show(losses)} the worst weights are {show(worst)}"
    value = float(component.value(worst + _INWARD * (prior - worst)))
    require(value <= radius + DERIVED, f"{found}, whose value {value:.8g} is above {radius:.8g}")
    for spread in np.geomspace(_NEAREST, 1, _RIVALS):
        far = worst + spread * (random.dirichlet(np.exp(losses)) - worst)
        rival = prior
        for step in 0.5 ** np.arange(1, _BISECTIONS):
            further = rival + step * (far - prior)
            rival = further if component.value(further) <= radius else rival
        require(
            rival @ losses <= worst @ losses + DERIVED,
            f"{found}, but {show(rival)} are worse, and value allows them",
        )
