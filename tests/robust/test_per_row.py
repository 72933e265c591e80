"""A radius for each row, against closed forms, cvxpy and projected gradient ascent."""

import math

import cvxpy as cp
import networks
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from wdro_core import InputError, robustify, worst_weights

BCE, CE = nn.BCEWithLogitsLoss(), nn.CrossEntropyLoss()
COEF = np.array([2.0, -1.0, 0.5, 0.25, -3.0, 0.1])


def rows(count=12):
    generator = np.random.default_rng(0)
    x = generator.uniform(-0.2, 1.2, (count, len(COEF))).clip(0, 1)
    return torch.tensor(x), torch.tensor(generator.integers(2, size=(count, 1))).double()


def worst_losses(x, y, rho, p=2, bounds=None, scale=1.0, fixed=()):
    losses = []
    for row, sign in zip(x.numpy(), 1 - 2 * y.numpy()[:, 0], strict=True):
        move = cp.Variable(len(row))
        limits = [cp.norm(move / scale, p) <= rho, *(move[k] == 0 for k in fixed)]
        limits += [row + move >= bounds[0], row + move <= bounds[1]] if bounds else []
        losses.append(cp.Problem(cp.Maximize(sign * COEF @ (row + move)), limits).solve())
    return np.logaddexp(0, losses)


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize("bounds", [None, (0, 1)])
def test_a_linear_model_against_cvxpy(linear, p, bounds):
    x, y = rows()
    cost, model = {"name": "norm", "p": p}, linear(COEF, dtype=torch.float64)
    robust = robustify(BCE, model, 0.6, cost, per_row=True, bounds=bounds, seed=0)
    worst = robust.worst_case(x, y)
    excess = worst_losses(x, y, 0.6, p, bounds).mean() - worst.risk.empirical
    assert worst.risk.value - worst.risk.empirical == pytest.approx(excess, rel=2e-3)
    assert (worst.points - x).norm(p, -1).max() <= 0.6 * (1 + 1e-9)
    assert 0.9 * excess < robust(x, y).item() - worst.risk.empirical < 1.0001 * excess


def test_scales_fixed_features_weights_and_a_loader(linear):
    x, y = rows()
    scale, weights = np.arange(1.0, 7), torch.arange(12.0)
    model = linear(COEF, dtype=torch.float64)
    robust = robustify(BCE, model, 0.1, per_row=True, scale=scale, fixed=[4], bounds=(0, 1))
    losses = worst_losses(x, y, 0.1, 2, (0, 1), scale, [4])
    truth = pytest.approx(np.average(losses, weights=weights), rel=1e-5)
    assert robust.risk(x, y, weights).value == truth
    assert robust.risk(DataLoader(TensorDataset(x, y, weights), 5)).value == truth
    assert robust.solved(x, y, weights).item() == truth


def test_the_gradient_is_the_closed_forms(linear):
    (x, y), model = rows(), linear(COEF, dtype=torch.float64)
    robustify(BCE, model, 0.3, per_row=True)(x, y).backward()
    exact = nn.functional.softplus((1 - 2 * y) * model(x) + 0.3 * model.weight.norm()).mean()
    torch.testing.assert_close(model.weight.grad, torch.autograd.grad(exact, model.weight)[0])


def test_rows_with_no_slope_are_searched_from_other_starts():
    x = torch.linspace(-2, 2, 41, dtype=torch.float64)[:, None]
    robust = robustify(lambda v: (v[:, 0] - 1.5).relu(), None, 2.0, per_row=True, seed=0)
    truth = (x + 0.5).relu().mean().item()
    assert robust.risk(x).value == pytest.approx(truth)
    assert robust(x).item() == pytest.approx(truth, rel=0.1)


def test_a_loss_that_outgrows_the_cost_has_a_worst_case():
    x = torch.tensor([[0.0], [1.0]])
    robust = robustify(lambda v: v[:, 0].exp(), None, 1.0, per_row=True)
    assert robust.risk(x).value == pytest.approx((math.e + math.e**2) / 2)


def test_with_a_divergence(linear):
    (x, y), model = rows(), linear(COEF, dtype=torch.float64)
    robust = robustify(BCE, model, 0.3, per_row=True, divergence="kl", divergence_radius=0.1)
    truth = pytest.approx(worst_weights(worst_losses(x, y, 0.3), "kl", 0.1).value, rel=1e-5)
    assert robust.risk(x, y).value == truth
    assert robust.eval()(x, y).item() == truth


def test_a_step_and_the_risk_beside_projected_gradient_ascent():
    study = networks.load("small-cnn", 0)
    networks.train(study, lambda x, y: CE(study.model(x), y), 40)
    model, x, y = study.model, study.x[:32], study.y[:32]
    attacked = networks.ascend(lambda z: CE(model(z), y), x, study.rho, study.bounds, 20)
    robust = robustify(CE, model, study.rho, per_row=True, bounds=study.bounds, seed=0)
    risk = robust.risk(x, y, metric="accuracy")
    excess = CE(model(attacked), y).item() - risk.empirical
    assert risk.value - risk.empirical >= excess
    assert robust(x, y).item() - risk.empirical >= 0.9 * excess
    assert risk.metric < risk.empirical_metric
    assert robust.diagnostics().search_share >= 0.9


def test_a_checkpoint_resumes_under_either_budget(mlp, batch):
    robust, resumed = (robustify(CE, mlp, 0.5, per_row=True) for _ in range(2))
    shared = robustify(CE, mlp, 0.5)
    robust(*batch)
    for other in (resumed, shared):
        other.load_state_dict(robust.state_dict())
    assert resumed(*batch) == robust(*batch)
    assert shared(*batch).item() == pytest.approx(shared.risk(*batch).value, rel=0.05)


def test_what_it_cannot_do_is_refused(mlp, batch):
    with pytest.raises(InputError, match="Drop epsilon"):
        robustify(CE, mlp, 0.5, per_row=True, epsilon=0.1)
    with pytest.raises(InputError, match="changes labels or categories"):
        robustify(CE, mlp, 0.5, "norm-label", "normal-bernoulli", per_row=True)(*batch)
