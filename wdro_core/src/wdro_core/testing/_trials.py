"""The points at which losses and regularizers are checked."""

import itertools
from typing import Any

import attrs
import numpy as np

from wdro_core.numerics import Vector
from wdro_core.testing._subject import Subject

SHARES = np.array([0.1, 0.3, 0.15, 0.25, 0.2])
STEPS = (0.03, 0.4, 5.0)
_SPREADS = (0.03, 0.15, 0.6, 3.0)  # from within the simplex to far outside it


def offers() -> dict[str, Any]:
    return {"fdes": SHARES.copy(), "prior": SHARES.copy()}


@attrs.frozen(eq=False)
class ProxTrial:
    """One call of a prox."""

    point: Vector
    lam: float
    answer: Vector

    @property
    def subgradient(self) -> Vector:
        return (self.point - self.answer) / self.lam

    def __str__(self) -> str:
        return f"prox({show(self.point)}, {self.lam:g}) is {show(self.answer)}"


def show(vector: Vector) -> str:
    return f"[{', '.join(f'{entry:.4g}' for entry in np.ravel(vector))}]"


def size_of(subject: Subject) -> int:
    given = subject.parameters
    return int(np.size(given.get("fdes", given.get("prior", SHARES))))


def trials(subject: Subject, component: Any) -> list[ProxTrial]:
    """Call the prox near the shares and far from them, with short steps and long."""
    size, rng = size_of(subject), np.random.default_rng(0)
    calls = [
        (1 / size + spread * rng.standard_normal(size), lam)
        for lam, spread in itertools.product(STEPS, _SPREADS)
    ]
    return [
        ProxTrial(point, lam, np.array(component.prox(point.copy(), lam))) for point, lam in calls
    ]
