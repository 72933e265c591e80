"""The estimators beside dro, skwdro, skfolio and plain scikit-learn.

Run: python estimators.py [--quick] [SECTION...]

Every contender runs in a process of its own on the same saved data. Its coefficients are then
judged here by one exact formula, so that times are compared at a known accuracy.
"""

import tempfile
from functools import partial
from pathlib import Path

import harness
import numpy as np
from harness import HERE, print_table, run
from sklearn.datasets import load_breast_cancer

from wdro_core.estimators import RobustLogisticRegression, RobustPortfolio

PEER_TIMEOUT, PLAIN_TIMEOUT = 120, 20
RADII = {
    "logistic": (0.01, 0.1, 0.3, 1, 1.3, 3),
    "linear": (0.01, 0.1, 0.3, 0.7, 1, 3),
    "svc": (0.01, 0.1, 1, 3),
    "quantile": (0.01, 0.1, 1, 3),
}


def contend(contender, peer=None, timeout=PEER_TIMEOUT, **data):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.npz"
        np.savez(path, **data)
        script = HERE / "estimators_contenders.py"
        return run(script, contender, path, peer=peer, timeout=timeout)


def numeric_rows(rows, columns=30):
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, columns))
    score = X @ random.normal(size=columns) * 2 / np.sqrt(columns)
    return (X - X.mean(0)) / X.std(0), (score + random.logistic(size=rows) > 0).astype(int)


def categorical_rows(rows, columns=30, levels=5):
    random = np.random.default_rng(0)
    codes = random.integers(levels, size=(rows, columns))
    score = (0.5 * random.normal(size=(columns, levels)))[np.arange(columns), codes].sum(axis=1)
    return codes, (score - score.mean() + random.logistic(size=rows) > 0).astype(int)


def beside_peer(title, goal, judge, X, y, ours, theirs):
    """Print both results, with the exact risk of each answer under `judge`'s problem."""
    optimum, best, rows = judge.fit(X, y).robust_risk_, judge.coef_, []
    for name, result in (("wdro", ours), theirs):
        if "failed" in result:
            rows.append({"contender": name, "seconds": result["failed"]})
            continue
        judge.coef_ = np.reshape(result["coef"], best.shape)
        if "intercept" in result:
            judge.intercept_ = np.ravel(result["intercept"])
        risk = judge.risk_curve(X, y, [judge.rho])[0]
        error = np.linalg.norm(judge.coef_ - best) / np.linalg.norm(best)
        rows.append(
            {
                "contender": name,
                "seconds": result["seconds"],
                "risk of its answer": f"{risk:.8f}",
                "above the optimum": f"{risk - optimum:.1e}",
                "risk it reports": f"{result['risk']:.8f}" if "risk" in result else "",
                "coefficients off by": f"{error:.2%}",
            }
        )
    if "seconds" in ours:
        ratio = theirs[1].get("seconds", PEER_TIMEOUT) / ours["seconds"]
        timed_out = theirs[1].get("failed", "").startswith("over")
        if timed_out or "seconds" in theirs[1]:
            rows[0] |= {"times faster": f"{'over ' * timed_out}{ratio:,.0f}", "goal": goal}
    print_table(title, rows)


def dro(quick):
    X, y = numeric_rows(500 if quick else 5000)
    options = {"rho": 0.02, "label_cost": 1.0}
    beside_peer(
        f"Logistic regression with a label cost, {len(X):,} × 30",
        "50, aiming for 300",
        RobustLogisticRegression(**options),
        X,
        y,
        contend("wdro", X=X, y=y, **options),
        ("dro", contend("dro", "dro", X=X, y=y, **options)),
    )


def skwdro(quick):
    X, y = load_breast_cancer(return_X_y=True)
    X, y = (X[::10, :5], y[::10]) if quick else (X, y)
    X = (X - X.mean(0)) / X.std(0)
    options = {"rho": 0.1, "epsilon": 2.5e-4, "sigma": 0.05}
    beside_peer(
        f"Smoothed logistic regression on breast_cancer, {X.shape[0]} × {X.shape[1]}; "
        "skwdro has its defaults but for the radius",
        "100",
        RobustLogisticRegression(**options),
        X,
        y,
        contend("wdro", X=X, y=y, **options),
        ("skwdro", contend("skwdro", "skwdro", X=X, y=y, rho=options["rho"])),
    )


def skfolio(quick):
    random, days = np.random.default_rng(0), 100 if quick else 2000
    market = 0.008 * random.standard_t(4, size=(days, 1)) * random.uniform(0.5, 1.5, 20)
    own = random.standard_t(4, size=(days, 20)) * random.uniform(0.005, 0.02, 20)
    X = random.uniform(0, 0.001, 20) + market + own
    # At skfolio's default radius the answer is equal shares; the small one tells solvers apart.
    for rho in (0.02, 0.001):
        beside_peer(
            f"Mean-CVaR portfolio, {days:,} days × 20 assets, ρ = {rho}",
            "10",
            RobustPortfolio(rho, standardize=False),
            X,
            None,
            contend("wdro_portfolio", X=X, rho=rho),
            ("skfolio", contend("skfolio", "skfolio", X=X, rho=rho)),
        )


def against_plain(case, ours, plain, goal):
    if failure := ours.get("failed") or plain.get("failed"):
        return case | {"wdro seconds": failure}
    return case | {
        "wdro seconds": ours["seconds"],
        "scikit-learn seconds": plain["seconds"],
        "times slower": ours["seconds"] / plain["seconds"],
        "goal": goal,
        "steps": ours["steps"],
        "proven gap": f"{ours['gap']:.0e}",
    }


def plain(quick):
    X, y = numeric_rows(10_000 if quick else 100_000)
    baseline = contend("sklearn", X=X, y=y)
    rows = [
        against_plain({"ρ": rho}, contend("wdro", X=X, y=y, rho=rho), baseline, "3")
        for rho in ("auto", 0.01, 0.1)
    ]
    print_table(f"Fixed labels beside plain LogisticRegression, {len(X):,} × 30", rows)


def categories(kind, quick):
    """Priced categories are slowest just short of the radius that leaves only a constant."""
    codes, y = categorical_rows(2000 if quick else 50_000)
    data = {"codes": codes, "y": y, "kind": kind, "patience": 1.5}
    baseline = contend("sklearn", timeout=PLAIN_TIMEOUT, **data)
    if cut_short := baseline.get("failed", "").startswith("over"):
        baseline = {"seconds": float(PLAIN_TIMEOUT)}
    rows = []
    for rho, price in ("auto", "auto"), (0.1, "one-hot"), *((rho, 1.0) for rho in RADII[kind]):
        ours = contend("wdro", rho=rho, category_cost=price, **data)
        case = {"ρ": rho, "category_cost": price}
        rows.append(against_plain(case, ours, baseline, "10" if rho == "auto" else "30"))
    print_table(
        f"{kind}: {len(y):,} rows of 30 categorical columns of 5 levels, from one data frame; "
        "scikit-learn's time includes its OneHotEncoder" + ", and was cut short" * cut_short,
        rows,
    )


def growth(quick):
    rows = []
    for size in (1000, 2000) if quick else (25_000, 50_000, 100_000, 200_000):
        codes, y = categorical_rows(size)
        result = contend("wdro", codes=codes, y=y, rho=0.1)
        rows.append({"rows": f"{size:,}", "seconds": result.get("seconds", result.get("failed"))})
        if "seconds" in result:
            rows[-1] |= {
                "µs a row": 1e6 * result["seconds"] / size,
                "steps": result["steps"],
                "peak MB": result["peak_mb"],
            }
    print_table("Growth with the rows: 30 categorical columns, ρ = 0.1 (goal: linear)", rows)


def main():
    sections = {part.__name__: part for part in (dro, skwdro, skfolio, plain, growth)}
    sections |= {f"categories-{kind}": partial(categories, kind) for kind in RADII}
    arguments = harness.options(__doc__, sections)
    for name in arguments.sections:
        sections[name](arguments.quick)


if __name__ == "__main__":
    main()
