"""Held-out worst-group and average loss, for a linear model, LightGBM and a network.

    python contrib/benchmarks/group_study.py [linear] [trees] [network] [--seeds N] [--quick]

A table's groups are one column's levels by the label, or for a numeric label the levels of two
columns. The images are scikit-learn's digits, 0 to 4 against 5 to 9, with a colour that follows
the label in 95% of the training rows. Losses are log losses, or squared errors of a standardised
label. Nothing is tuned.
"""

import pickle
import sys
import tempfile
from functools import cache
from pathlib import Path

import harness
import numpy as np
import pandas as pd
from divergences import CVAR, dro_module
from harness import print_table, report

GROUPS = {
    "vote by state": ["collegeed"],
    "wages by region": ["ethnicity", "parttime"],
    "incomes by period": ["gender", "educcat"],
    "insurance by region": ["hhi"],
    "spending by site": ["female", "hlthf"],
    "injury by year": ["seatbelt"],
    "opinion by period": ["sex"],
}
TRAINING_ROWS = 2_000
TREES = {"num_leaves": 8, "learning_rate": 0.1, "verbose": -1, "n_jobs": 1}
BOOSTING_ROUNDS, STEPS, BATCH = 60, 400, 128
ADVERSARIES = {"worst-group": ("worst-group", None), "kl": ("kl", 0.1), "cvar": (CVAR, None)}
METHODS = ["plain", "balanced", *ADVERSARIES]


@cache
def tables():
    from assessment_tasks import tuning

    return dict(tuning())


def splits(seed):
    """Yield a name, whether to classify, and (X, y, groups) for training and for testing."""
    from sklearn.datasets import load_digits

    random = np.random.default_rng(seed)
    for name, task in tables().items():
        keys = task.X[GROUPS[name]].assign(label=task.y * task.classifying)
        groups = keys.groupby(list(keys), observed=True, dropna=False).ngroup().to_numpy()
        X = pd.get_dummies(task.X, drop_first=True).astype(float)
        X = ((X - X.mean()) / X.std()).fillna(0).to_numpy()
        y = task.y if task.classifying else (task.y - task.y.mean()) / task.y.std()
        parts = np.split(random.permutation(len(y)), [TRAINING_ROWS])
        yield name.split()[0], task.classifying, *((X[at], y[at], groups[at]) for at in parts)
    images, digits = load_digits(return_X_y=True)
    halves = []
    for at, strays in zip(
        np.split(random.permutation(len(digits)), [1200]), (0.05, 0.5), strict=True
    ):
        y = digits[at] >= 5
        red = y ^ (random.random(len(at)) < strays)
        grey = images[at].reshape(-1, 4, 2, 4, 2).mean((2, 4)).reshape(-1, 16) / 8
        X = np.hstack([grey * (1 + red[:, None]), grey * (2 - red[:, None])]) / 2
        halves.append((X + 0.1 * random.normal(size=X.shape), y * 1.0, 2 * y + red))
    yield "digits", True, *halves


def balanced(groups):
    weights = 1 / np.bincount(groups)[groups]
    return weights / weights.mean()


def linear(method, classifying, X, y, groups, new, seed):
    from wdro_core.estimators import RobustLinearRegression, RobustLogisticRegression

    # Slight moves keep a rare level from separating the classes, where "auto" would make none.
    rho = "auto" if method in ("plain", "balanced", "worst-group") else 0.005
    model = (RobustLogisticRegression if classifying else RobustLinearRegression)(rho, seed=seed)
    method = method.removeprefix("exact ")
    if method in ADVERSARIES:
        divergence, radius = ADVERSARIES[method]
        model.set_params(divergence=divergence, divergence_radius=radius)
    weights = balanced(groups) if method == "balanced" else None
    model.fit(X, y, weights, groups if method == "worst-group" else None)
    return model.decision_function(new) if classifying else model.predict(new)


def trees(method, classifying, X, y, groups, new, seed):
    from lightgbm import LGBMClassifier, LGBMRegressor

    from wdro_core.estimators import Robust

    model = (LGBMClassifier if classifying else LGBMRegressor)(
        n_estimators=BOOSTING_ROUNDS, **TREES
    )
    if method in ADVERSARIES:
        robust = Robust(model, *ADVERSARIES[method], seed=seed)
        model = robust.fit(X, y, groups=groups if method == "worst-group" else None).estimator_
    else:
        model.fit(X, y, sample_weight=balanced(groups) if method == "balanced" else None)
    return model.predict(new, raw_score=True)


def network(method, classifying, X, y, groups, new, seed):
    import torch
    from torch import nn

    from wdro_core import robustify

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(X.shape[1], 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))
    divergence, radius = ADVERSARIES.get(method, (None, None))
    criterion = nn.BCEWithLogitsLoss() if classifying else nn.MSELoss()
    loss = robustify(criterion, model, 0, divergence=divergence, divergence_radius=radius)
    X, y, new, weights = (torch.tensor(each).float() for each in (X, y, new, balanced(groups)))
    optimiser = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)
    for at in torch.randint(len(y), (STEPS, BATCH)):
        optimiser.zero_grad()
        known = groups[at.numpy()] if method == "worst-group" else None
        loss(X[at], y[at], weights[at] if method == "balanced" else None, known).backward()
        optimiser.step()
        schedule.step()
    return model(new).detach().double().numpy()


def dro_trees(path):
    """In the peer's environment: each of its boosted models' raw scores, on each split."""
    module, scores = dro_module("tree_model.lgbm"), []
    kinds = {"dro kl": (module.KLDRO_LGBM, 0.1), "dro cvar": (module.CVaRDRO_LGBM, 0.2)}
    for _, classifying, (X, y, _), (new, *_) in pickle.loads(Path(path).read_bytes()):
        scores.append({})
        for method, (kind, size) in kinds.items():
            model = kind(size, "classification" if classifying else "regression")
            model.update({"num_boost_round": BOOSTING_ROUNDS, **TREES})
            model.fit(X, y)
            scores[-1][method] = model.model.predict(new, raw_score=True).tolist()
    report(scores=scores)


def peer_scores(cases):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "cases.pickle").write_bytes(pickle.dumps(cases))
        found = harness.run(__file__, "--dro", path, peer="dro-boosted")
    if "failed" in found:
        print(f"dro failed: {found['failed']}")
    return found.get("scores", [{}] * len(cases))


def measured(scores, classifying, y, groups, training_groups):
    """The average weighs the groups as the training rows do."""
    losses = np.logaddexp(0, (1 - 2 * y) * scores) if classifying else (y - scores) ** 2
    means = pd.Series(losses).groupby(groups).mean()
    hits = pd.Series((scores > 0) == y).groupby(groups).mean().min() if classifying else np.nan
    average = means.reindex(training_groups).mean()
    return {"worst-group loss": means.max(), "average loss": average, "worst-group accuracy": hits}


def study(learner, cases):
    others, lines = peer_scores(cases) if learner is trees else [{}] * len(cases), []
    methods = METHODS + ["exact worst-group"] * (learner is linear)
    for seed, ((name, classifying, train, test), peers) in enumerate(
        zip(cases, others, strict=True)
    ):
        own = {method: learner(method, classifying, *train, test[0], seed) for method in methods}
        for method, scores in (own | peers).items():
            figures = measured(np.array(scores), classifying, *test[1:], train[2])
            lines.append({"case": seed, "task": name, "method": method, **figures})
    results = pd.DataFrame(lines).set_index(["case", "task", "method"])
    means = results.groupby(["task", "method"], sort=False).mean()
    for measure in means:
        table = means[measure].unstack(sort=False).dropna()
        table.loc["mean"] = table.mean()
        print_table(f"{learner.__name__}: {measure}", table.reset_index().to_dict("records"))
    worst = results["worst-group loss"].unstack()
    changes = 100 * (worst.filter(like="worst-group").div(worst["balanced"], axis=0) - 1)
    tasks = [*changes.groupby("task", sort=False), ("all", changes)]
    print_table(
        f"{learner.__name__}: worst-group loss against balanced weights, in percent",
        [
            {"task": name} | {key: f"{own[key].mean():+.1f} ± {own[key].sem():.1f}" for key in own}
            for name, own in tasks
        ],
    )


LEARNERS = {"linear": linear, "trees": trees, "network": network}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--dro"]:
        dro_trees(sys.argv[2])
    else:
        given = harness.options(__doc__, LEARNERS, seeds=3)
        cases = [case for seed in range(int(given.seeds)) for case in splits(seed)]
        for section in given.sections:
            study(LEARNERS[section], cases[-1:] if given.quick else cases)
