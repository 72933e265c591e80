"""How the errors of estimated targets move what a calibration aims at."""

from collections.abc import Hashable, Sequence
from typing import Self

import attrs
import numpy as np
from scipy import sparse

from wdro_core.errors import Argument, InputError, Message
from wdro_core.inference import Estimate
from wdro_core.inference.steps import published
from wdro_core.numerics import Vector
from wdro_core.numerics.limits import check_limit
from wdro_core.targets import Goal, Target
from wdro_core.weighting._estimation._calibration import Calibration

MAX_ESTIMATED = 5_000  # their covariance matrix is dense


@attrs.frozen(eq=False)
class TargetErrors:
    """The estimates behind the targets of some calibrations.

    Attributes:
        jacobian: The derivative, in each estimate, of the wanted mean of each population's
            columns and then of the logarithm of its size, one population after another.
    """

    estimates: Sequence[Estimate]
    jacobian: sparse.csr_array

    @classmethod
    def of(cls, calibrations: Sequence[Calibration], *, unstated: bool) -> Self | None:
        """With `unstated`, take a weighted population table for a sample."""
        targets = [goal.target for each in calibrations for goal in each.goals]
        count = sum(len(target.given) for target in targets if _has_errors(target, unstated))
        if not count:
            return None
        units = "numbers that may have sampling errors"
        remedy = Message("If they are known counts, say so: ", Argument("weight_is", "counts"), ".")
        check_limit("The targets have", count, units, MAX_ESTIMATED, remedy)
        shared: dict[Hashable, list[Estimate]] = {}
        estimates: list[Estimate] = []
        blocks = []
        for calibration in calibrations:
            own = [_estimates(goal.target, unstated, shared) for goal in calibration.goals]
            known = np.array([each is not None for part in own for each in part], dtype=bool)
            blocks.append(_jacobian(calibration, own)[:, np.flatnonzero(known)])
            estimates += [each for part in own for each in part if each is not None]
        return cls(estimates, sparse.block_diag(blocks, format="csr"))


def _has_errors(target: Target, unstated: bool) -> bool:
    stated = (each.is_stated or unstated for each in target.uncertainties if each)
    return target.se is not None or any(stated)


def _estimates(
    target: Target, unstated: bool, shared: dict[Hashable, list[Estimate]]
) -> Sequence[Estimate | None]:
    """Return the estimate behind each number as it was given, or None if it is known."""
    if target.se is not None:
        # One published figure that serves several groups errs once.
        key = (target.columns, target.kind, target.given.tobytes(), target.se.tobytes())
        if key not in shared:
            shares = target.kind == "shares"
            shared[key] = published(target.given.tolist(), target.se, shares=shares)
        return shared[key]
    found = [
        each.estimate() if each and (each.is_stated or unstated) else None
        for each in target.uncertainties
    ]
    if not all(np.isfinite(each.se) for each in found if each is not None):
        raise InputError(
            f"The target on {target.name} rests on too few sampling units of its reference sample "
            "to show its error. Use coarser levels or groups."
        )
    return found or [None] * (len(target.cuts) or len(target.given))


def _jacobian(
    calibration: Calibration, estimates: Sequence[Sequence[Estimate | None]]
) -> sparse.csr_array:
    goals, ends = calibration.goals, np.cumsum([len(part) for part in estimates])
    starts = ends - [len(part) for part in estimates]
    on_size = np.zeros(ends[-1])
    sizing = [at for at, goal in enumerate(goals) if goal.target.implies_size]
    if sizing and not calibration.size_is_given and all(any(estimates[at]) for at in sizing):
        on_size[starts[sizing[0]] : ends[sizing[0]]] = (
            calibration.scale / calibration.population_size
        )
    wanted = sparse.block_diag([_on_wanted(goal) for goal in goals], format="csr")
    # A total is a mean only once it is divided by the size.
    divided = np.concatenate([-goal.wanted * _is_divided(goal) for goal in goals])
    size_row = sparse.csr_array(on_size[None])
    wanted += sparse.csr_array(divided[:, None]) @ size_row
    return sparse.vstack([calibration.aim_slopes() @ wanted, size_row], format="csr")


def _is_divided(goal: Goal) -> bool:
    return goal.target.is_total and not goal.target.implies_size


def _on_wanted(goal: Goal) -> Vector:
    """Return the derivative of a goal's shares or mean in the numbers that were given."""
    target, count = goal.target, len(goal.wanted)
    if target.cuts:
        return np.eye(count, count - 1) - np.eye(count, count - 1, k=-1)
    if target.levels and target.ignores_missing:
        return np.asarray((np.eye(count) - goal.wanted[:, None]) / target.given.sum())
    return np.eye(count) / goal.unit
