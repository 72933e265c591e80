"""What reweighting costs: worst weights, linear fits beside dro's, and a training step.

    python contrib/benchmarks/divergences.py [weights] [linear] [kl] [step] [--quick]

dro's model is scored by `worst_weights`, so both objectives are measured alike. With its default
solver, dro's KL model fails from 2,000 rows, so `kl` has 1,000 rows, and SCS on 5,000.
"""

import importlib.util
import sys
from functools import partial

import harness
import numpy as np
from harness import best_time, print_table, report

CVAR = {"name": "cvar", "share": 0.2}
# Ours, its radius, dro's module and class, and the same ball in its terms.
BALLS = {
    "kl": ("kl", 0.1, "kl_dro", "KLDRO", {"eps": 0.1}),
    "chi-square": ("chi-square", 0.1, "chi2_dro", "Chi2DRO", {"eps": 0.2}),
    "cvar": (CVAR, None, "cvar_dro", "CVaRDRO", {"alpha": 0.2}),
}
FEATURES = 20
PEER_PATIENCE = 30  # seconds, of which starting up takes well under half


def dro_module(name):
    """Import one module, entering dro's packages without running their imports of torch."""
    for package in ("dro", f"dro.{name.split('.')[0]}"):
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(f"dro.{name}")


def table(rows, kind):
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, FEATURES))
    y = X @ np.linspace(-1, 1, FEATURES) + 0.3 * random.normal(size=rows)
    return X, np.sign(y) if kind == "logistic" else y


def dro_fit(name, rows, kind, solver):
    (*_, module, class_name, ball), (X, y) = BALLS[name], table(int(rows), kind)
    made = getattr(dro_module(f"linear_model.{module}"), class_name)
    model = made(FEATURES, model_type=kind, solver=solver)
    model.update(ball)
    seconds, fitted = best_time(lambda: model.fit(X, y), 3, patience=2)
    report(seconds=seconds, coef=list(fitted["theta"]), intercept=float(fitted["b"]))


def weights(quick):
    from wdro_core import worst_weights

    losses = np.random.default_rng(0).exponential(size=10**6 if quick else 10**7)
    unit = best_time(partial(np.exp, losses))[0]
    for name, (divergence, radius, *_) in BALLS.items():
        seconds = best_time(partial(worst_weights, losses, divergence, radius), 3)[0]
        yield {"divergence": name, "seconds": seconds, "np.exp calls": seconds / unit}


def beside_dro(name, rows, solver="CLARABEL"):
    from wdro_core import worst_weights
    from wdro_core.estimators import RobustLinearRegression, RobustLogisticRegression

    divergence, radius = BALLS[name][:2]
    for kind, estimator in ("logistic", RobustLogisticRegression), ("ols", RobustLinearRegression):
        X, y = table(rows, kind)
        model = estimator(0, divergence=divergence, divergence_radius=radius)
        seconds = best_time(partial(model.fit, X, y), 20)[0]
        line = {"loss": kind, "divergence": name, "rows": rows, "dro's solver": solver}
        line["wdro s"], arguments = seconds, ("--dro", name, rows, kind, solver)
        peer = harness.run(__file__, *arguments, peer="dro", timeout=PEER_PATIENCE)
        if "failed" in peer:
            timed_out = peer["failed"].startswith("over")
            least = {"times": f"over {PEER_PATIENCE / 2 / seconds:,.0f}"} if timed_out else {}
            yield line | {"dro s": peer["failed"][:60]} | least
            continue
        scores = X @ peer["coef"] + peer["intercept"]
        losses = np.logaddexp(0, -y * scores) if kind == "logistic" else (y - scores) ** 2
        excess = worst_weights(losses, divergence, radius).value / model.robust_risk_ - 1
        times = peer["seconds"] / seconds
        yield line | {"dro s": peer["seconds"], "times": times, "dro's excess risk": excess}


def linear(quick):
    for name in BALLS:
        yield from beside_dro(name, 500 if quick else 5_000)


def kl(quick):
    yield from beside_dro("kl", 500 if quick else 1_000)
    yield from beside_dro("kl", 500 if quick else 5_000, "SCS")


def step(quick):
    import torch
    from torch import nn

    from wdro_core import robustify

    torch.manual_seed(0)
    x, y, groups = torch.randn(256, 64), torch.randint(10, (256,)), torch.randint(4, (256,))
    criterion = nn.CrossEntropyLoss()

    def seconds(divergence=None, radius=None, groups=None):
        layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        model = nn.Sequential(*layers)
        optimiser = torch.optim.SGD(model.parameters(), 0.01)
        robust = robustify(criterion, model, 0, divergence=divergence, divergence_radius=radius)

        def steps():
            for _ in range(48 if quick else 240):
                optimiser.zero_grad()
                (robust(x, y, None, groups) if divergence else criterion(model(x), y)).backward()
                optimiser.step()

        return best_time(steps)[0]

    plain = seconds()
    cases = {name: ball[:2] for name, ball in BALLS.items()}
    cases |= {"kl, groups": ("kl", 0.1, groups), "worst-group": ("worst-group", None, groups)}
    for name, case in cases.items():
        yield {"divergence": name, "plain steps": seconds(*case) / plain}


SECTIONS = {"weights": weights, "linear": linear, "kl": kl, "step": step}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--dro"]:
        dro_fit(*sys.argv[2:])
    else:
        given = harness.options(__doc__, SECTIONS)
        for section in given.sections:
            print_table(section, SECTIONS[section](given.quick))
