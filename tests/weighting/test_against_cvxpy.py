"""Random mixes of losses, regularizers, bounds and gaps, solved again by cvxpy."""

import os

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from weighting_cases import failure

from wdro_core import weigh

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")

SEEDS = range(int(os.environ.get("WDRO_SEEDS", "60")))


def random_loss(rng, on_shares):
    width = rng.uniform(0.005, 0.06)
    losses = [
        {"name": "equality"},
        {"name": "equality"},
        {"name": "inequality", "lower": -width, "upper": width / 2},
        {"name": "least-squares", "diag_weight": 10 ** rng.uniform(-0.5, 2)},
        {"name": "kl", "scale": 10 ** rng.uniform(-1, 3)},
        {"name": "entropy"},
    ]
    return losses[rng.integers(6 if on_shares else 4)]


def random_problem(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(30, 120))
    trait = rng.normal(size=rows)
    tilt = np.exp(rng.uniform(0.1, 0.9) * trait)
    table, targets = pd.DataFrame({"base": rng.uniform(1, 4, rows)}), []
    for name in "abcd"[: rng.integers(1, 5)]:
        values = trait + rng.normal(size=rows)
        if on_shares := rng.random() < 0.7:
            values = pd.qcut(values, int(rng.integers(2, 7)), labels=False).astype(float)
            shares = np.bincount(values.astype(int), tilt * rng.uniform(0.5, 1.5, rows))
            target = {"shares": dict(enumerate(shares / shares.sum()))}
        else:
            values = 3 * values + 10
            target = {"mean": np.average(values, weights=tilt)}
        if rng.random() < 0.25:
            values[rng.choice(rows, 3)] = np.nan
        table[name] = values
        targets.append({"column": name, "loss": random_loss(rng, on_shares)} | target)
    regularizers = [
        {"name": "kl"},
        {"name": "kl", "limit": 3.0},
        {"name": "entropy"},
        {"name": "chi-square"},
        {"name": "logit", "lower": 0.2, "upper": 4.0},
    ]
    options = {
        "regularizer": regularizers[rng.integers(5)],
        "lam": 10 ** rng.uniform(-2, 1),
        "base_weight": "base",
        "allow_negative": bool(rng.random() < 0.2),
    }
    if rng.random() < 0.5:
        options["ratio_bounds"] = rng.uniform(0.1, 0.7), rng.uniform(1.4, 4)
    if rng.random() < 0.3:
        options["weight_bounds"] = rng.uniform(0.2, 1), rng.uniform(4, 9)
    if rng.random() < 0.2:
        table["home"] = np.arange(rows) // 2
        table["base"] = table.groupby("home")["base"].transform("first")
        options["same_within"] = "home"
    return table, targets, options


def reference(convex, table, targets, options):
    """Return the optimal weights, or None if there are none, with gaps held as the docs say."""
    base, held = table["base"].to_numpy(), {}
    shares = {t["column"]: base @ table[t["column"]].isna() for t in targets}
    spec = options["regularizer"]
    limits = 0, np.inf
    if "limit" in spec or "lower" in spec:
        limits = spec.get("lower") or 1 / spec["limit"], spec.get("upper") or spec["limit"]
    signed = options["allow_negative"] and spec["name"] == "chi-square"
    raking = {"name": "entropy" if spec["name"] == "entropy" else "kl"}
    piloting = options | {"regularizer": spec if signed else raking, "limits": limits}
    for level in sorted(set(shares.values()) - {0}):
        earlier = [target for target in targets if shares[target["column"]] < level]
        if (pilot := minimiser(convex, table, earlier, piloting, held)) is None:
            return None
        for name in (name for name, share in shares.items() if share == level):
            held[name] = pilot @ table[name].isna() / pilot.sum()
    return minimiser(convex, table, targets, options, held)


def minimiser(convex, table, targets, options, held):
    base = table["base"].to_numpy()
    weights = cp.Variable(len(base), nonneg=not options["allow_negative"])
    w = weights / base.sum()
    cost, constraints = convex.regularizer(options["regularizer"], w, base / base.sum())
    cost, constraints = options["lam"] * cost, [*constraints, cp.sum(w) == 1]
    for name, scale in ("ratio_bounds", base), ("weight_bounds", 1), ("limits", base):
        if np.isfinite(options.get(name, np.inf)).all():
            lower, upper = options[name]
            constraints += [weights >= lower * scale, weights <= upper * scale]
    if "same_within" in options:
        constraints.append(weights[1::2] == weights[:-1:2])
    for target in targets:
        values, loss = table[target["column"]].to_numpy(), target["loss"]
        wanted = np.array(
            list(target["shares"].values()) if "shares" in target else [target["mean"]]
        )
        columns = values == np.arange(len(wanted))[:, None] if "shares" in target else values[None]
        if gaps := held.get(target["column"], 0):
            constraints.append(np.isnan(values) @ w == gaps)
        more, rules = convex.loss(loss, np.nan_to_num(columns) @ w / (1 - gaps), wanted)
        cost, constraints = cost + more, constraints + rules
    convex.minimum(cost / options["lam"], constraints)
    return weights.value


@pytest.mark.parametrize("seed", SEEDS)
def test_both_methods_find_the_optimum_or_say_what_would_work(convex, seed):
    table, targets, options = random_problem(seed)
    expected = reference(convex, table, targets, options)
    if expected is not None:
        dual, admm = (weigh(table, targets, **options, method=m) for m in ("auto", "admm"))
        assert (dual.method, admm.method) == ("dual", "admm")
        np.testing.assert_allclose(dual.weights, expected, rtol=2e-3, atol=2e-3)
        np.testing.assert_allclose(admm.weights, dual.weights, rtol=1e-4, atol=1e-4)
        assert max(dual.residual, admm.residual) < 1e-10
        assert dual.gap < 1e-8
        return
    error = failure(table, targets, **options)
    conflict = [target for target in targets if target["column"] in error.conflict]
    # Without the other targets, the gaps would be held at other shares.
    complete = table.notna().all(axis=None)
    assert not complete or reference(convex, table, conflict, options) is None
    if complete and " within " in str(error).split(" meet ")[0]:
        for target in conflict:
            others = [other for other in conflict if other is not target]
            assert reference(convex, table, others, options) is not None
    if error.nearest is not None:
        assert weigh(table, error.nearest, **options).status == "optimal"
        assert weigh(table, targets, **options, on_infeasible="nearest").status == "nearest"
    wider = {
        name: pair for name in ("ratio_bounds", "weight_bounds") if (pair := getattr(error, name))
    }
    if wider:
        assert weigh(table, targets, **options | wider).status == "optimal"
