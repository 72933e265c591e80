"""Judges weigh(like=...) on biased samples of real tables, beside raking and Meta's balance.

error        three tables that played no part in fixing the rule
development  the three that did, without balance
coverage     how often the 95% intervals hold the truth, on the development tables
speed        100,000 rows, beside balance, which is stopped after --patience seconds

An error is the root mean square miss of the outcomes' means, in their standard deviations. balance
is slow, so it gets the first --peer_draws draws, and its weights are kept in the temporary folder.
"""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import HERE, best_time, options, print_table, run
from like_tables import DEVELOPMENT, JUDGED, SELECTIONS, WITH_INTERACTIONS, cces, draw

from wdro_core import weigh
from wdro_core.weighting import targets_from

ROWS = 1_500
BANDS = (0.2, 0.4, 0.6, 0.8)


def raked(sample, population, amounts):
    requests = [
        {"column": name} | amounts if column.dtype == float else name
        for name, column in population.items()
    ]
    return weigh(sample, targets_from(population, requests), on_infeasible="nearest")


METHODS = {
    "like": lambda sample, population: weigh(sample, like=population),
    "raking, means": lambda *both: raked(*both, {"kind": "mean"}),
    "raking, quintiles": lambda *both: raked(*both, {"quantiles": BANDS}),
}


def with_balance(columns, draws, folder=None, patience=36_000):
    """Return balance's weights for each draw, and the seconds of those that were not kept."""
    text = columns.to_csv(index=False)

    def digest(data):
        return hashlib.sha256(data).hexdigest()[:16]

    folder = folder or Path(tempfile.gettempdir()) / "wdro-like" / digest(text.encode())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "population.csv").write_text(text)
    names = [digest(rows.tobytes()) for rows in draws]
    for name, rows in zip(names, draws, strict=True):
        np.save(folder / f"{name}.rows.npy", rows)
    levels = columns.select_dtypes(exclude="number")
    found = run(HERE / "like_balance.py", folder, *levels, peer="balance", timeout=patience)
    if found.get("failed", "").startswith("over"):
        raise TimeoutError
    if "failed" in found:
        raise SystemExit(f"balance failed: {found['failed']}")
    return [np.load(folder / f"{name}.weights.npy") for name in names], found["seconds"]


def squared_error(outcomes, rows, weights):
    own = ((outcomes - outcomes.mean()) / outcomes.std()).iloc[rows]
    return float(np.mean((weights @ own.fillna(0) / (weights @ own.notna())) ** 2))


def records(tables, draws, peer_draws):
    for name, make in tables.items():
        columns, outcomes = make()
        cases = [(kind, seed) for kind in SELECTIONS for seed in range(draws)]
        drawn = {case: draw(columns, case[0], ROWS, case[1]) for case in cases}
        few = [case for case in cases if case[1] < peer_draws]
        theirs = with_balance(columns, [drawn[case] for case in few])[0] if few else []
        peers = dict(zip(few, theirs, strict=True))
        for case, rows in drawn.items():
            weights = {"unweighted": np.ones(len(rows))}
            weights |= {m: fit(columns.iloc[rows], columns).weights for m, fit in METHODS.items()}
            weights |= {"balance": peers[case]} if case in peers else {}
            errors = {m: squared_error(outcomes, rows, own) for m, own in weights.items()}
            yield {"table": name, "selection": case[0]} | errors


def summarised(found, by):
    """Give each method's error, and like's over the best other's with its bootstrap interval."""
    for key, part in found.groupby(by, sort=False):
        errors = part.select_dtypes("number").dropna(axis=1)
        means = errors.mean() ** 0.5
        rival = means.drop(["like", "unweighted"]).idxmin()
        picks = np.random.default_rng(0).integers(len(part), size=(2000, len(part)))
        ours, theirs = (errors[name].to_numpy()[picks].mean(axis=1) for name in ("like", rival))
        low, high = np.quantile(ours / theirs, [0.025, 0.975]) ** 0.5
        ratio = f"{means['like'] / means[rival]:.2f} ({low:.2f} to {high:.2f})"
        labels = dict(zip(by, key, strict=True))
        yield labels | {"draws": len(part)} | means.to_dict() | {"like / best other": ratio}


def error(tables, draws, peer_draws):
    found = pd.DataFrame(records(tables, draws, peer_draws))
    found["interactions"] = np.where(found.selection.isin(WITH_INTERACTIONS), "yes", "no")
    print_table("By table", summarised(found, ["table", "selection"]))
    print_table("All tables", summarised(found, ["selection"]))
    if peer_draws:
        for by in ["table", "interactions"], ["selection"]:
            print_table("The draws that balance weighed", summarised(found.dropna(), by))


def coverage(draws):
    """The draws take an eighth of a fixed table, which the intervals are told through `fpc`."""
    found = []
    for make in DEVELOPMENT.values():
        columns, outcomes = make()
        for kind, seed in ((kind, seed) for kind in SELECTIONS for seed in range(draws)):
            rows = draw(columns, kind, ROWS, seed)
            sample = columns.join(outcomes).iloc[rows]
            for method in "like", "raking, means":
                result = METHODS[method](sample, columns)
                for name, truth in outcomes.mean().items():
                    mean = result.mean(name, fpc=len(columns))
                    ends = {"interval": mean.interval, "shift interval": mean.shift_interval}
                    held = {key: low <= truth <= high for key, (low, high) in ends.items()}
                    found.append({"selection": kind, "method": method} | held)
    shares = pd.DataFrame(found).groupby(["selection", "method"], sort=False).mean()
    print_table("Coverage", shares.reset_index().to_dict("records"))


def speed(rows, patience):
    """The sample is drawn, with interactions, from twice as many rows of the CCES, resampled."""
    table = cces(rows=10**6)
    picks = np.random.default_rng(0).integers(len(table.columns), size=2 * rows)
    columns, outcomes = (part.iloc[picks].reset_index(drop=True) for part in table)
    drawn = draw(columns, "pairs", rows, 0)
    sample = columns.iloc[drawn]
    ours, result = best_time(lambda: weigh(sample, like=columns), repeats=3)
    first, _ = best_time(lambda: result.mean(outcomes["ideo"].to_numpy()[drawn]), repeats=1)
    lines = [("like", ours, result.weights)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            (weights,), (theirs,) = with_balance(columns, [drawn], Path(folder), patience)
            lines.append(("balance", theirs, weights))
        except TimeoutError:
            ratio = f"{patience / ours:.0f} times like's"
            print(f"balance was stopped after {patience:g} s, with its start-up: {ratio}.")
    print_table(
        f"{len(drawn):,} rows, like {len(columns):,}; like's first estimate takes {first:.2g} s",
        [
            {"method": name, "seconds": seconds, "times like's": seconds / ours}
            | {"error": squared_error(outcomes, drawn, own) ** 0.5}
            for name, seconds, own in lines
        ],
    )


if __name__ == "__main__":
    sections = ("error", "development", "coverage", "speed")
    given = options(__doc__, sections, draws=50, peer_draws=2, patience=60)
    draws, peer_draws = (2, 0) if given.quick else (int(given.draws), int(given.peer_draws))
    if "error" in given.sections:
        error(JUDGED, draws, peer_draws)
    if "development" in given.sections:
        error(DEVELOPMENT, draws, 0)
    if "coverage" in given.sections:
        coverage(max(draws // 2, 1))
    if "speed" in given.sections:
        speed(2_000 if given.quick else 100_000, given.patience)
