"""A portfolio's bounds and linear constraints, as the solver takes them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from wdro_core.errors import InputError
from wdro_core.estimators._engine import Polytope
from wdro_core.numerics import Vector, as_finite
from wdro_core.phrases import listed

PerColumn: TypeAlias = float | Sequence[float] | Mapping[str, float]

_NO_ROOM = 1e-9  # in shares of the whole: less is rounding in the user's figures
_WELL_INSIDE = 0.1  # of an equal share: with this much room, equal shares are a good start
_REDUNDANT = 1e-10  # a relative singular value, below which an equality repeats others


def per_column(name: str, given: Any, columns: list[str], default: float) -> Vector:
    """Read one number, a list in the columns' order, or a mapping or Series with their names."""
    if hasattr(given, "items"):
        by_name = {str(column): value for column, value in given.items()}
        if unknown := [column for column in by_name if column not in columns]:
            raise InputError(f"{name} names {unknown[0]!r}, which is not a column of X.")
        given = [by_name.get(column, default) for column in columns]
    if not isinstance(given, list | tuple | np.ndarray):
        given = [given] * len(columns)
    if len(given) != len(columns):
        raise InputError(f"{name} has {len(given)} numbers, but X has {len(columns)} columns.")
    return np.array([as_finite(name, value) for value in given])


def polytope(lowest: Vector, highest: Vector, constraints: Any, assets: list[str]) -> Polytope:
    """Return the shares allowed. They sum to 1."""
    count, identity = len(assets), sparse.eye_array(len(assets), format="csr")
    binding = highest < 1 - (lowest.sum() - lowest)
    rows, limits = [-identity, identity[np.flatnonzero(binding)]], [-lowest, highest[binding]]
    names = [f"the min_weight of {asset!r}" for asset in assets]
    names += [f"the max_weight of {asset!r}" for asset in np.array(assets, dtype=object)[binding]]
    if constraints is not None and not isinstance(constraints, list | tuple):
        raise InputError(f"constraints must be a list of mappings, not {constraints!r:.60}.")
    for at, entry in enumerate(constraints or ()):
        name, keys = f"constraints[{at}]", set(entry) if isinstance(entry, Mapping) else set()
        if not {"assets"} < keys <= {"assets", "min", "max"}:
            raise InputError(f'{name} must have "assets", with "min", "max" or both.')
        factors = per_column(f'{name}["assets"]', entry["assets"], assets, 0.0)
        size = float(np.abs(factors).max()) or 1.0
        for key, sign in (("min", -1 / size), ("max", 1 / size)):
            if key in entry:
                rows.append(sparse.csr_array(sign * factors[None, :]))
                limits.append(np.array([sign * as_finite(f'{name}["{key}"]', entry[key])]))
                names.append(f"the {key} of {name}")
    matrix, bounds = sparse.vstack(rows, format="csr"), np.concatenate(limits)
    centre = np.full(count, 1 / count)
    tight = np.zeros(len(bounds), dtype=bool)
    if (bounds - matrix @ centre).min() < _WELL_INSIDE / count:
        centre, tight = _centre(matrix, bounds, names)
    equalities = np.vstack([np.ones(count), matrix[np.flatnonzero(tight)].toarray()])
    _, sizes, axes = np.linalg.svd(equalities, full_matrices=False)
    loose = np.flatnonzero(~tight)
    return Polytope(matrix[loose], bounds[loose], axes[sizes > _REDUNDANT * sizes[0]], centre)


def _centre(matrix: Any, bounds: Vector, names: list[str]) -> tuple[Vector, np.ndarray]:
    """Return the shares furthest inside the limits, and mark the limits that leave no room."""
    count, tight = matrix.shape[1], np.zeros(len(bounds), dtype=bool)
    while True:
        found = linprog(
            np.r_[np.zeros(count), -1.0],
            sparse.hstack([matrix, sparse.csr_array(1.0 * ~tight[:, None])]),
            bounds,
            [np.r_[np.ones(count), 0.0]],
            [1.0],
            bounds=[(None, None)] * count + [(None, 1.0)],
            options={"primal_feasibility_tolerance": _NO_ROOM},
        )
        room = found.x[-1] if found.success else -math.inf
        if room > _NO_ROOM:
            return found.x[:-1], tight
        # The limits with a multiplier are those that together leave no room.
        blocking = found.ineqlin.marginals < -_NO_ROOM if found.success else tight
        if room < -_NO_ROOM or not (blocking & ~tight).any():
            blamed = [names[at] for at in np.flatnonzero(blocking)]
            raise InputError(f"No shares that sum to 1 meet all of these: {listed(blamed)}.")
        tight |= blocking
