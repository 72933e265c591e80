"""Seeded tables, and the Wasserstein problem written out in full for cvxpy."""

import itertools

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest


def _table(seed, rows=30, numeric=3, levels=(), regression=False):
    """Return a frame with unequal units, a target and weights."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(rows, numeric))
    score = values @ random.normal(size=numeric) + 0.7 * random.normal(size=rows)
    X = pd.DataFrame(3 + values * random.uniform(0.3, 3, numeric)).add_prefix("n")
    for column, count in enumerate(levels):
        codes = random.permutation(np.arange(rows) % count)
        score += 1.5 * random.normal(size=count)[codes]
        X[f"c{column}"] = [f"level {code}" for code in codes]
    y = 5 + 2 * score if regression else (score > np.quantile(score, 0.4)).astype(int)
    return X, y, random.uniform(0.2, 2, rows)


def _conic_optimum(model, X, y, weights):
    """The optimal robust risk, with a constraint for every label and combination of levels."""
    kind, rho = type(model).__name__, model.rho
    squares, quantile = kind == "RobustLinearRegression", kind == "RobustQuantileRegressor"
    power = model.power or (2 if squares else 1)
    weights = weights / weights.sum()

    def spread(values):
        variance = weights @ (values - weights @ values) ** 2
        return np.sqrt(variance) if model.standardize else np.ones_like(variance)

    numeric = X.select_dtypes("number").to_numpy()
    codes = {name: pd.factorize(X[name])[0] for name in X.select_dtypes(exclude="number")}
    prices = 1.0 if model.category_cost == "auto" else model.category_cost
    prices = prices if isinstance(prices, dict) else dict.fromkeys(codes, prices)
    effects = {name: cp.Variable(codes[name].max() + 1) for name in codes}
    # At power 2, λ is of order 1 / ρ; the conic solver is more accurate on unknowns near 1.
    unit = rho ** (power - 1)
    lam, reach = cp.Variable(nonneg=True) / unit, cp.Variable(nonneg=True) * unit
    worst = cp.Variable(len(y))
    base, steepness = cp.Variable() + np.zeros(len(y)), cp.Constant(0)
    if numeric.size:
        coef = cp.Variable(numeric.shape[1])
        base = base + numeric / spread(numeric) @ coef
        steepness = cp.norm(coef, {1: "inf", 2: 2, "inf": 1}[model.p])
    lipschitz = max(model.quantile, 1 - model.quantile) if quantile else 1
    constraints = [lipschitz * steepness <= lam, reach == 0]
    if power == 2:
        bound = cp.Variable()
        constraints = [steepness <= bound, cp.quad_over_lin(bound, lam * unit) <= reach / unit]
    labels = [(1, 0)]
    if model.label_cost and quantile:
        constraints.append(lipschitz * spread(y) / model.label_cost <= lam)
    elif model.label_cost:
        labels.append((-1, model.label_cost))

    # Every row is repeated with each combination of levels, and each label.
    cases = itertools.product(
        range(len(y)), labels, *(range(each.size) for each in effects.values())
    )
    rows, changes, *chosen = map(np.array, zip(*cases, strict=True))
    (flips, price), score, y = changes.T, base[rows], np.asarray(y)[rows]
    for name, levels in zip(codes, chosen, strict=True):
        score = score + effects[name][levels]
        price = price + prices[name] * (codes[name][rows] != levels)
    allowed, margin = worst[rows] + lam * price, cp.multiply(flips * (2 * y - 1), score)
    if squares:  # (y − score)² ≤ allowed · (1 − reach)
        sides = cp.vstack([2 * (y - score), allowed - (1 - reach)])
        constraints.append(cp.SOC(allowed + (1 - reach), sides))
    elif quantile:
        for slope in (model.quantile, model.quantile - 1):
            constraints.append(slope * (y - score) + slope**2 * reach / 4 <= allowed)
    elif kind == "RobustSVC":
        constraints.append(cp.pos(1 - margin + reach / 4) <= allowed)
    else:
        constraints.append(cp.logistic(-margin) <= allowed)
    problem = cp.Problem(cp.Minimize(lam * rho**power + weights @ worst), constraints)
    return problem.solve(solver="CLARABEL", tol_feas=1e-10)


@pytest.fixture(scope="session")
def table():
    return _table


@pytest.fixture(scope="session")
def conic_optimum():
    return _conic_optimum
