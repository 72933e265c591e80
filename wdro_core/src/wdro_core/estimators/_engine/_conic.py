"""A second solver for least squares whose categories change, by Clarabel.

With more levels than rows and a tiny radius, the model all but interpolates, and the smoothed
objective of our own method can be too flat for it to prove an answer. Here each row has an unknown
and each scenario a cone, which is slower on large tables but needs no smoothing.
"""

import numpy as np
from scipy import sparse

from wdro_core.errors import ConvergenceError
from wdro_core.estimators._engine._cones import Orthant, SecondOrder
from wdro_core.estimators._engine._interior import FIRST_MU, ConeOptimum, ConeProgram, Waypoint
from wdro_core.estimators._engine._rows import ScenarioRows
from wdro_core.estimators._engine._tolerances import TOLERANCE, risk_scale
from wdro_core.extras import needs_extra
from wdro_core.numerics import Vector
from wdro_core.numerics.gram import scaled_rows

_MAX_ROUNDS = 200


def minimise_squares(program: ConeProgram, rho: float) -> ConeOptimum:
    """Add each row's worst scenario until none is worse."""
    with needs_extra("sklearn", "This fit"):
        import clarabel

    rows, width, steps = program.rows, len(program.start), 0
    assert rows is not None
    assert program.worse_scenarios is not None
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = TOLERANCE / 100
    cost = np.r_[program.linear, rows.weights]
    fixed, kinds, x = [], [], program.start
    for cone in program.cones:
        assert isinstance(cone, Orthant | SecondOrder)
        constant = cone.slack(np.zeros(width))
        matrix = sparse.csr_array(cone.change(np.eye(width)))
        matrix.resize((len(constant), len(cost)))
        fixed.append((matrix, constant))
        kind = clarabel.NonnegativeConeT if isinstance(cone, Orthant) else clarabel.SecondOrderConeT
        kinds.append(kind(len(constant)))
    for _ in range(_MAX_ROUNDS):
        matrices, constants = zip(*fixed, _scenario_cones(rows, x, rho), strict=True)
        found = clarabel.DefaultSolver(
            sparse.csc_matrix((len(cost), len(cost))),
            cost,
            sparse.csc_matrix(-sparse.vstack(matrices)),
            np.concatenate(constants),
            kinds + [clarabel.SecondOrderConeT(3)] * len(rows.scenarios.rows),
            settings,
        ).solve()
        if str(found.status) not in ("Solved", "AlmostSolved"):
            break
        (x, bounds), steps = np.split(np.array(found.x), [width]), steps + found.iterations
        state = rows.state(x, TOLERANCE)
        listed = bounds if state is None else state.worst
        more = program.worse_scenarios(x, listed + TOLERANCE * risk_scale(found.obj_val), False)
        if more is None:
            return ConeOptimum(x, found.obj_val_dual, steps, Waypoint(program.start, FIRST_MU))
        rows = rows.extended(more)
    raise ConvergenceError(
        "The solver could not prove its answer optimal. Look for columns of extreme values, or for "
        "a radius or cost many orders of magnitude from 1."
    )


def _scenario_cones(rows: ScenarioRows, x: Vector, rho: float) -> tuple[sparse.csr_array, Vector]:
    """z² ≤ a b as ‖(a − b, 2z)‖ ≤ a + b, with a the row's bound plus the price, and b = 1 − v."""
    scenarios, count, width = rows.scenarios, len(rows.scenarios.rows), len(x)
    # At a tiny radius a price can be 1e5 times b. Moving a factor from a to b keeps the digits.
    balance = np.sqrt(1 + np.abs(scenarios.linear[0] * x[-2]))
    shape, each = (count, width + len(rows.weights)), np.arange(count)

    def column(values: np.ndarray, at: np.ndarray | int) -> sparse.csr_array:
        return sparse.csr_array((values, (each, np.broadcast_to(at, count))), shape=shape)

    scores = sparse.csr_array(rows.design.matrix)[scenarios.rows]
    scores.resize((count, width))
    scores = scores if scenarios.extra is None else scores + scenarios.extra
    scores.resize(shape)
    a = column(np.ones(count), width + scenarios.rows) - column(scenarios.linear[0], width - 2)
    a, b = scaled_rows(1 / balance, a), column(-rho * balance, width - 1)
    stacked = sparse.vstack([a + b, a - b, scaled_rows(2 * scenarios.signs, scores)], format="csr")
    constants = np.r_[balance, -balance, 2 * scenarios.offsets]
    order = np.arange(3 * count).reshape(3, count).T.ravel()
    return stacked[order], constants[order]
