"""The built-in functions, written again for cvxpy."""

import cvxpy as cp
import numpy as np
import pytest


class Convex:
    """Gives the cost and the constraints of a built-in loss or regularizer, from its spec."""

    @staticmethod
    def loss(spec, f, fdes):
        match spec["name"]:
            case "equality":
                return 0, [f == fdes]
            case "inequality":
                return 0, [f >= fdes + spec["lower"], f <= fdes + spec["upper"]]
            case "least-squares":
                return cp.sum_squares(cp.multiply(spec.get("diag_weight", 1), f - fdes)) / 2, []
            case "kl":
                return spec.get("scale", 1) * cp.sum(cp.rel_entr(f, fdes)), []
            case "entropy":
                return -cp.sum(cp.entr(f)), []

    @staticmethod
    def regularizer(spec, w, prior):
        if spec["name"] == "entropy":
            prior = np.full(len(prior), 1 / len(prior))
        g, limit = w / prior, spec.get("limit")
        limits = [g >= 1 / limit, g <= limit] if limit else []
        match spec["name"]:
            case "kl":
                return -prior @ cp.entr(g), limits
            case "entropy":
                return -prior @ cp.entr(g) - np.log(len(prior)) * cp.sum(w), limits
            case "chi-square":
                return prior @ cp.square(g - 1) / 2, []
            case "zero":
                return 0, []
            case "logit":
                low, high = spec["lower"], spec["upper"]
                distance = cp.rel_entr(g - low, 1 - low) + cp.rel_entr(high - g, high - 1)
                return prior @ distance * (1 - low) * (high - 1) / (high - low), []

    @staticmethod
    def minimum(cost, constraints):
        """Return the least cost, which is infinite if the constraints cannot be met."""
        problem = cp.Problem(cp.Minimize(cost), constraints)
        try:
            return problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
        except cp.SolverError:
            return problem.solve(cp.SCS, eps=1e-9)


@pytest.fixture
def convex():
    return Convex
