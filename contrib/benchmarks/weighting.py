"""Time, memory and accuracy of `weigh` and `select` beside other packages.

    python contrib/benchmarks/weighting.py [--quick] [--timeout SECONDS_FOR_A_PEER] [SECTION ...]

Every contender runs in a process of its own, from a table already in its own format, and is asked
for the accuracy that wdro gives by default. Its weights are judged here: "target error" is the
largest miss of a share or mean, and "from optimum" the largest relative distance of a weight from
the solution that this file computes by itself. R needs the packages survey and MASS (on Debian,
r-cran-survey and r-cran-mass).
"""

import json
import tempfile
from pathlib import Path

import harness
import numpy as np
from harness import HERE, print_table, run
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.special import rel_entr
from workloads import panel, paper

RAKE, CALIBRATE = "R survey::rake", "R survey::calibrate"
CONVEX = ["empirical-calibration", CALIBRATE]
RAKERS = ["weightipy", "svy", "balance", RAKE]
SAME_PROBLEM = 1e-3  # from the optimum; trimming lands much further away
SELECTION_BOUND = 0.018824


def design_of(table, shares, means):
    """Return the sparse matrix of every level and numeric column, and its targets."""
    blocks = [
        sparse.eye_array(len(wanted), format="csr")[table[name].cat.codes.to_numpy()]
        for name, wanted in shares.items()
    ]
    blocks += [sparse.csr_array(table[[name]].to_numpy()) for name in means]
    wanted = [share for each in shares.values() for share in each.values()]
    return sparse.hstack(blocks, format="csr"), np.array([*wanted, *means.values()])


def optimal_weights(design, wanted, bounds=None, linear=False):
    """Newton's method on the calibration equations. The weights have mean 1."""
    rows, multipliers = design.shape[0], np.zeros(len(wanted))
    for _ in range(60):
        free = 1 + design @ multipliers if linear else np.exp(design @ multipliers)
        weights = np.clip(free, *bounds) if bounds else free
        miss = wanted - design.T @ weights / rows
        if np.abs(miss).max() < 1e-12:
            return weights
        slopes = (weights == free) * (1 if linear else free) / rows
        hessian = design.T @ design.multiply(slopes[:, None])
        ridged = hessian + 1e-9 * sparse.diags_array(hessian.diagonal())
        step = splu(ridged.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0).solve(miss)
        multipliers += step / max(1, np.abs(design @ step).max() / 2)
    raise RuntimeError("The reference solution did not converge.")


def contest(names, table, shares, timeout, **options):
    """Yield each contender's row of figures and its weights, which are None if it failed."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        columns = {name: table[name].cat.codes for name in shares}
        np.savez(folder / "columns.npz", **columns, **table[list(options.get("means", {}))])
        (folder / "problem.json").write_text(json.dumps({"shares": shares, **options}))
        for name in names:
            in_r = name.startswith("R ")
            peer = None if in_r or name == "wdro" else name.split(",")[0]
            figures = run(
                HERE / "weighting_contenders.py",
                name,
                folder,
                timeout,
                peer=peer,
                timeout=timeout if peer else 600,
            )
            if "failed" in figures:
                yield {"contender": name, "note": figures["failed"][:70].replace("|", "/")}, None
            else:
                weights = np.load(folder / "weights.npy")
                row = {"contender": name, "seconds": figures["seconds"]}
                yield row | {"peak MB": figures["peak_mb"]}, weights / weights.mean()


def weighing(title, peers, table, shares, timeout, **options):
    design, wanted = design_of(table, shares, options.get("means", {}))
    optimum = optimal_weights(design, wanted, options.get("bounds"), options.get("linear"))
    if bounds := options.get("bounds"):
        title += f" ({np.isin(optimum, bounds).mean():.0%} of the rows are at a bound)"
    rows = []
    for row, weights in contest(["wdro", *peers], table, shares, timeout, **options):
        if weights is not None:
            row["target error"] = np.abs(design.T @ weights / len(table) - wanted).max()
            # Linear weights pass through 0, where a relative distance means nothing.
            sizes = np.maximum(np.abs(optimum), 1) if options.get("linear") else optimum
            row["from optimum"] = (np.abs(weights - optimum) / sizes).max()
        rows.append(row)
    return compared(title, rows)


def compared(title, rows):
    ours = rows[0]
    for row in rows:
        if "seconds" in row:
            row["times wdro's"] = row["seconds"] / ours.get("seconds", np.nan)
    columns = [*dict.fromkeys(key for row in rows for key in row if key != "note"), "note"]
    print_table(title, [{key: row.get(key, "") for key in columns} for row in rows])
    return rows


def goal(text, measured, least=-np.inf, most=np.inf):
    wanted = f"≥ {least:g}" if least > -np.inf else f"≤ {most:g}"
    verdict = (
        "not shown" if np.isnan(measured) else "met" if least <= measured <= most else "MISSED"
    )
    return {"goal": text, "wanted": wanted, "measured": float(measured), "verdict": verdict}


def speed_goal(text, rows, least, among=lambda row: True):
    finished = [row for row in rows[1:] if "seconds" in row and among(row)]
    if not finished:
        return goal(f"{text}: no such peer finished; raise --timeout", np.nan, least)
    fastest = min(finished, key=lambda row: row["seconds"])
    return goal(f"{text}: times faster than {fastest['contender']}", fastest["times wdro's"], least)


def accuracy_goal(text, rows):
    return goal(f"{text}: target error", rows[0].get("target error", np.nan), most=1e-10)


def at_optimum(row):
    return row["from optimum"] <= SAME_PROBLEM


def paper_section(scale, timeout):
    peers = ["rswjax", "rswjax, eps_abs 1e-8", *RAKERS, *CONVEX]
    rows = weighing("Raking paper()", peers, *paper(max(int(10_000 * scale), 2_000)), timeout)
    yield speed_goal("paper()", rows, 100, lambda row: row["contender"].startswith("rswjax"))
    yield speed_goal("paper(), fastest peer", rows, 5)
    yield accuracy_goal("paper()", rows)


def panel_section(scale, timeout):
    size = int(1_000_000 * scale)
    name = f"panel({size:_})"
    rows = weighing(f"Raking {name}", [*RAKERS, *CONVEX, "rswjax"], *panel(size), timeout)
    yield speed_goal(name, rows, 4, lambda row: row["contender"] == "weightipy")
    yield speed_goal(f"{name}, fastest peer", rows, 100)
    yield accuracy_goal(name, rows)


def bounds_section(scale, timeout):
    size = int(1_000_000 * scale)
    title = f"Raking panel({size:_}) with ratio bounds 0.5 and 1.8"
    peers = ["weightipy", "svy", *CONVEX]
    rows = weighing(title, peers, *panel(size), timeout, bounds=(0.5, 1.8))
    yield speed_goal("Bounds, same problem", rows, 5, at_optimum)


def continuous_section(scale, timeout):
    table, shares = panel(int(1_000_000 * scale))
    table["x"] = table["v1"].cat.codes / 5 + np.random.default_rng(1).normal(size=len(table))
    options = {"means": {"x": table["x"].mean() + 0.15}}
    name = f"panel({len(table):_}) with a continuous target"
    rows = weighing(f"Raking {name}", CONVEX, table, shares, timeout, **options)
    yield speed_goal("Continuous target, raking", rows, 5, at_optimum)
    title = f"Linear calibration of {name}"
    rows = weighing(title, ["svy", CALIBRATE], table, shares, timeout, linear=True, **options)
    yield speed_goal("Continuous target, linear", rows, 5, at_optimum)


def scaling_section(scale, timeout):
    rows = []
    for size in (int(each * scale) for each in (100_000, 1_000_000, 10_000_000)):
        table, shares = panel(size)
        ((row, weights),) = contest(["wdro"], table, shares, timeout)
        if weights is not None:
            row["target error"] = max(
                np.abs(np.bincount(table[name].cat.codes, weights) / size - [*each.values()]).max()
                for name, each in shares.items()
            )
        rows.append({"rows": f"{size:,}"} | row)
    print_table("Raking panel(rows)", rows)
    for small, large in (rows[:2], rows[1:]):
        ratio = large.get("seconds", np.nan) / small.get("seconds", np.nan)
        yield goal(f"Time for {large['rows']} rows over {small['rows']}", ratio, most=12)
    yield goal(f"Peak MB on {rows[-1]['rows']} rows", rows[-1].get("peak MB", np.nan), most=2000)


def levels_section(scale, timeout):
    table, shares = panel(int(200_000 * max(scale, 0.1)))
    random = np.random.default_rng(2)
    names = [f"L{level}" for level in range(5_000)]
    table["area"] = np.array(names)[random.permutation(len(table)) % len(names)]
    table["area"] = table["area"].astype("category").cat.reorder_categories(names)
    shares = {name: shares[name] for name in ("v0", "v1", "v2")}
    shares["area"] = dict(zip(names, random.dirichlet(np.full(len(names), 8.0)), strict=True))
    title = f"Raking {len(table):,} rows to a margin of 5,000 levels and three small ones"
    yield accuracy_goal("5,000 levels", weighing(title, ["svy", RAKE], table, shares, timeout))


def select_section(scale, timeout):
    table, shares = paper() if scale == 1 else paper(400)
    k = len(table) // 20
    design, wanted = design_of(table, shares, {})
    rows = []
    for row, weights in contest(["wdro", "rswjax"], table, shares, 6 * timeout, k=k):
        if weights is not None:
            row["rows"] = np.count_nonzero(weights)
            row["objective"] = rel_entr(design.T @ weights / len(table), wanted).sum()
        rows.append(row)
    compared(f"Selecting {k} of the {len(table):,} rows of paper() under KL losses", rows)
    yield speed_goal("select", rows, 5)
    if scale == 1:
        excess = 100 * (rows[0].get("objective", np.nan) / SELECTION_BOUND - 1)
        yield goal(f"select: percent above the bound {SELECTION_BOUND}", excess, most=1)


SECTIONS = {
    "paper": paper_section,
    "panel": panel_section,
    "bounds": bounds_section,
    "continuous": continuous_section,
    "scaling": scaling_section,
    "levels": levels_section,
    "select": select_section,
}


def main():
    arguments = harness.options(__doc__, SECTIONS, timeout=90)
    scale = 0.01 if arguments.quick else 1
    goals = [
        each for name in arguments.sections for each in SECTIONS[name](scale, arguments.timeout)
    ]
    print_table("Goals (quick sizes prove nothing)" if arguments.quick else "Goals", goals)


if __name__ == "__main__":
    main()
