"""The rows on which samplers and costs are checked."""

import itertools
from typing import Any

import torch
from torch import Tensor

from wdro_core.testing._subject import Subject, require

SIGMA = 0.1


class _SquaredDistance:
    """The cost offered to samplers that take one; the kit relies on no plugin being installed."""

    def cost(
        self, xi: Tensor, zeta: Tensor, xi_labels: Tensor | None, zeta_labels: Tensor | None
    ) -> Tensor:
        return (zeta - xi).square().flatten(2).sum(-1)


def offers() -> dict[str, Any]:
    # ±1 is a valid value of a continuous feature, a two-level category and a label alike.
    xi = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=4)), dtype=torch.float64)
    labels = xi.prod(1, keepdim=True)
    return {"xi": xi, "xi_labels": labels, "sigma": SIGMA, "seed": 0, "cost": _SquaredDistance()}


def centre(subject: Subject) -> tuple[Tensor, Tensor | None]:
    """Return a copy of the kit's rows and labels, or of those among the parameters."""
    given = offers() | dict(subject.parameters)
    own_rows_only = "xi" in subject.parameters and "xi_labels" not in subject.parameters
    labels = None if own_rows_only else given["xi_labels"]
    return given["xi"].clone(), None if labels is None else labels.clone()


def require_draws(draws: Any, count: int, xi: Tensor, labels: Tensor | None) -> None:
    """Require what `sample(count)` promises for this centre."""
    require(
        isinstance(draws, tuple) and len(draws) == 2 and isinstance(draws[0], Tensor),
        f"sample must return the pair (zeta, zeta_labels or None), not {draws!r:.60}",
    )
    for name, drawn, origin in zip(("zeta", "zeta_labels"), draws, (xi, labels), strict=True):
        if drawn is not None:
            expected = None if origin is None else (count, *origin.shape)
            require(
                drawn.shape == expected, f"{name} has shape {tuple(drawn.shape)}, not {expected}"
            )
            require(drawn.isfinite().all(), f"{name} is not finite")
