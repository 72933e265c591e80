"""One contender of weighting.py: `weighting_contenders.py NAME FOLDER SECONDS`.

The folder holds a problem, and receives the weights. Each function below turns the problem into
the inputs that its package documents, untimed, and returns the call to time.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from harness import HERE, best_time, report

TOLERANCE = 1e-10


class Problem:
    """A table, its target shares and means, and optionally bounds, a linear distance or k."""

    def __init__(self, folder):
        self.folder = Path(folder)
        spec = json.loads((self.folder / "problem.json").read_text())
        self.shares, self.means = spec["shares"], spec.get("means", {})
        self.bounds, self.linear, self.k = spec.get("bounds"), spec.get("linear"), spec.get("k")
        with np.load(self.folder / "columns.npz") as columns:
            self.table = pd.DataFrame(
                {
                    name: pd.Categorical.from_codes(columns[name], list(wanted))
                    for name, wanted in self.shares.items()
                }
                | {name: columns[name] for name in self.means}
            )
        self.rows = len(self.table)

    @property
    def totals(self):
        return {
            name: {level: share * self.rows for level, share in wanted.items()}
            for name, wanted in self.shares.items()
        }

    def dummies(self, skip):
        """Return a dense design without the first `skip` levels of each margin, and its targets."""
        design = pd.get_dummies(self.table[list(self.shares)], drop_first=bool(skip), dtype=float)
        wanted = [share for each in self.shares.values() for share in list(each.values())[skip:]]
        return design.join(self.table[list(self.means)]), np.array([*wanted, *self.means.values()])


def wdro(problem):
    from wdro_core import select, weigh

    targets = [{"column": name, "shares": wanted} for name, wanted in problem.shares.items()]
    targets += [{"column": name, "mean": mean} for name, mean in problem.means.items()]
    if problem.k:
        return lambda: np.bincount(
            select(problem.table, targets, problem.k, seed=0).rows, minlength=problem.rows
        )
    options = {"regularizer": "chi-square", "allow_negative": True} if problem.linear else {}
    return lambda: weigh(problem.table, targets, ratio_bounds=problem.bounds, **options).weights


def weightipy(problem):
    import weightipy

    percents = {
        name: {level: 100 * share for level, share in wanted.items()}
        for name, wanted in problem.shares.items()
    }
    options = {"cap": problem.bounds[1]} if problem.bounds else {}  # it fails on a pair of caps
    return lambda: weightipy.weight(
        problem.table, weightipy.scheme_from_dict(percents, rim_params=options)
    )


def svy(problem):
    import polars as pl
    import svy

    data = pl.from_pandas(problem.table).with_columns(base=pl.lit(1.0))
    sample = svy.Sample(data, svy.Design(wgt="base"))
    if problem.linear:
        controls = {svy.Cat(name): totals for name, totals in problem.totals.items()}
        controls |= {name: mean * problem.rows for name, mean in problem.means.items()}
        return lambda: sample.weighting.calibrate(controls=controls, wgt_name="w").data["w"]
    options = {"tol": TOLERANCE, "max_iter": 1000, "wgt_name": "w", "controls": problem.totals}
    if problem.bounds:  # its `bounds` are only checked; it enforces them by trimming and raking
        lower, upper = problem.bounds
        options["trimming"] = svy.TrimConfig(lower=lower, upper=upper, max_iter=100)
    return lambda: sample.weighting.rake(**options).data["w"]


def balance(problem):
    from balance.weighting_methods.rake import rake

    # Its `target_margins` are rounded to a synthetic table. A weighted table whose rows cut every
    # margin's cumulative shares holds them exactly.
    cumulative = {name: np.cumsum(list(each.values())) for name, each in problem.shares.items()}
    cuts = np.unique(np.concatenate([[0, 1], *(each[:-1] for each in cumulative.values())]))
    target = pd.DataFrame(
        {
            name: pd.Categorical.from_codes(
                np.searchsorted(each, (cuts[1:] + cuts[:-1]) / 2), list(problem.shares[name])
            )
            for name, each in cumulative.items()
        }
    )
    base, sizes = pd.Series(np.ones(problem.rows)), pd.Series(np.diff(cuts) * problem.rows)
    return lambda: rake(
        problem.table,
        base,
        target,
        sizes,
        transformations=None,
        convergence_rate=TOLERANCE,
        rate_tolerance=0,
    )["weight"].sort_index()


def empirical_calibration(problem):
    import empirical_calibration as ec

    design, wanted = problem.dummies(skip=1)
    covariates = design.to_numpy()
    lower, upper = np.divide(problem.bounds, problem.rows) if problem.bounds else (0.0, 1.0)
    return lambda: ec.calibrate(
        covariates, wanted[None], objective=ec.Objective.ENTROPY, min_weight=lower, max_weight=upper
    )[0]


def rswjax(problem, **options):
    import rswjax

    design, _ = problem.dummies(skip=0)
    loss = rswjax.KLLoss if problem.k else rswjax.EqualityLoss
    losses = [loss(np.array(list(wanted.values()))) for wanted in problem.shares.values()]
    regularizer = rswjax.BooleanRegularizer(problem.k) if problem.k else rswjax.EntropyRegularizer()
    return lambda: rswjax.rsw(design, None, losses, regularizer, 1.0, **options)[0]


def rswjax_tight(problem):
    return rswjax(problem, eps_abs=1e-8)  # the setting in its README


def run_r(problem, function, limit):
    """R times itself and reads its own peak memory, so that neither includes this process."""
    for name in problem.shares:
        problem.table[name].cat.codes.to_numpy(np.int32).tofile(problem.folder / f"{name}.bin")
    for name in problem.means:
        problem.table[name].to_numpy().tofile(problem.folder / f"{name}.bin")
    wanted = [(name, share) for name, each in problem.shares.items() for share in each.values()]
    pd.DataFrame([*wanted, *problem.means.items()], columns=["column", "wanted"]).to_csv(
        problem.folder / "targets.csv", index=False
    )
    distance = "linear" if problem.linear else "raking"
    arguments = [problem.folder, problem.rows, function, distance, *(problem.bounds or ())]
    command = ["Rscript", HERE / "weighting_survey.R", *map(str, arguments)]
    try:  # stopped from here, since the harness would stop this process and leave R running
        done = subprocess.run(command, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        sys.exit(f"over {limit:g} s")
    if done.returncode:
        sys.exit(" ".join(done.stderr.split())[:200])
    seconds, peak = map(float, done.stdout.split()[-2:])
    return np.fromfile(problem.folder / "weights.bin"), {"seconds": seconds, "peak_mb": peak}


CONTENDERS = {
    "wdro": wdro,
    "weightipy": weightipy,
    "svy": svy,
    "balance": balance,
    "empirical-calibration": empirical_calibration,
    "rswjax": rswjax,
    "rswjax, eps_abs 1e-8": rswjax_tight,
}

if __name__ == "__main__":
    name, problem = sys.argv[1], Problem(sys.argv[2])
    if name.startswith("R "):
        weights, figures = run_r(problem, name.split("::")[1], float(sys.argv[3]))
    else:
        seconds, weights = best_time(CONTENDERS[name](problem), patience=3)
        figures = {"seconds": seconds}
    np.save(problem.folder / "weights.npy", np.asarray(weights))
    report(**figures)
