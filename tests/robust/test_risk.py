"""The risk against reference values, closed forms and quadrature."""

import math

import numpy as np
import pytest
import torch
from reference import ROBUST_CASES
from scipy import optimize, special, stats
from torch import nn

from wdro_core import ConvergenceError, make_sampler, robustify
from wdro_core.robust import risk_curve

SINKHORN = [case for case in ROBUST_CASES if "sinkhorn" in case["kind"]]
LOGISTIC, SQUARES = nn.BCEWithLogitsLoss(), nn.MSELoss()
POWER_1 = {"name": "norm", "power": 1}


def hinge(outputs, y):
    return (1 - (2 * y - 1) * outputs[:, 0]).relu()


def first_output(outputs):
    return outputs[:, 0]


def excess(risk):
    return risk.value - risk.empirical


def minimum_over_lam(dual):
    found = optimize.minimize_scalar(lambda t: dual(math.exp(t)), bounds=(-9, 9), method="bounded")
    return found.fun


def margin_excess(loss, model, x, y, rho):
    """The worst case of a linear classifier, by a grid of moves along its coefficients."""
    margins = (model(x)[:, 0] * (2 * y - 1)).detach().double().numpy()
    lengths = np.r_[0, rho * np.geomspace(1e-3, 1e3, 1500)]
    losses = loss(margins[:, None] - model.weight.norm().item() * lengths)
    worst = minimum_over_lam(lambda lam: lam * rho**2 + (losses - lam * lengths**2).max(1).mean())
    return worst - loss(margins).mean()


@pytest.mark.parametrize("case", SINKHORN, ids=lambda case: f"{case['data']}-{case['epsilon']}")
def test_reference_values(case, tensors, linear):
    x, y = tensors(case["data"])
    criterion = LOGISTIC if "logistic" in case["kind"] else SQUARES
    settings = {key: case[key] for key in ("rho", "epsilon", "sigma")}
    robust = robustify(criterion, linear(case["coef"], case["intercept"]), **settings, seed=0)
    risk = robust.risk(x, y)
    assert risk.value == pytest.approx(case["risk"], rel=2e-4)
    assert risk.lam == pytest.approx(case["lam"], rel=0.01)
    assert risk.empirical == pytest.approx(case["empirical_risk"], rel=1e-5)
    assert robust(x, y).item() == pytest.approx(case["risk"], rel=5e-3)


@pytest.mark.parametrize("features", [1, 30, 3000])
def test_defaults_give_the_worst_case_of_squares(features, linear):
    x, model = torch.randn(60, features), linear(torch.randn(features) / features**0.5)
    y = model(x)[:, 0].detach() + 0.5 * torch.randn(60)
    robust = robustify(SQUARES, model, 0.3, seed=0)
    risk = robust.risk(x, y)
    truth = (risk.empirical**0.5 + 0.3 * model.weight.norm().item()) ** 2 - risk.empirical
    assert excess(risk) == pytest.approx(truth, rel=0.015)
    assert robust(x, y).item() - risk.empirical == pytest.approx(truth, rel=0.02)


def test_squares_with_a_perfect_fit(linear):
    x, model = torch.randn(20, 3), linear([1.0, 2.0, 2.0])
    risk = robustify(SQUARES, model, 0.1, seed=0).risk(x, model(x).detach())
    assert risk.value == pytest.approx(0.09, rel=0.02)


@pytest.mark.parametrize(
    ("features", "size", "rho"),
    [(1, 2, 0.1), (2, 10, 0.01), (30, 2, 2.0), (30, 20, 0.1), (3000, 5, 0.3)],
)
@pytest.mark.parametrize("kind", ["logistic", "hinge"])
def test_defaults_give_the_worst_case_of_classifiers(kind, features, size, rho, linear):
    x, coef = torch.randn(50, features), torch.randn(features)
    model = linear(size * coef / coef.norm())
    y = (model(x)[:, 0] + torch.randn(50) > 0).float()
    criterion, loss = {
        "logistic": (LOGISTIC, lambda margin: np.logaddexp(0, -margin)),
        "hinge": (hinge, lambda margin: np.maximum(0, 1 - margin)),
    }[kind]
    risk = robustify(criterion, model, rho, seed=0).risk(x, y)
    assert excess(risk) == pytest.approx(margin_excess(loss, model, x, y, rho), rel=0.02)
    assert risk.spent == pytest.approx(rho**2, rel=0.01)


def test_hinge_that_is_flat_at_every_row(linear):
    x = torch.cat([torch.randn(10, 4) * 0.2 + 2, torch.randn(10, 4) * 0.2 - 2])
    y, model = (x[:, 0] > 0).float(), linear([1.0, 0.5, 0.5, 0.2])
    risk = robustify(hinge, model, 0.2, seed=0).risk(x, y)
    truth = margin_excess(lambda margin: np.maximum(0, 1 - margin), model, x, y, 0.2)
    assert risk.empirical == 0
    assert risk.value == pytest.approx(truth, rel=0.02)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize("cost", ["norm", POWER_1, "norm-label"])
def test_the_risk_follows_the_scale_of_the_loss(factor, cost, mlp, batch):
    def scaled(outputs, y):
        return factor * nn.functional.cross_entropy(outputs, y, reduction="none")

    one = robustify(nn.CrossEntropyLoss(), mlp, 0.3, cost, seed=0)
    other = robustify(scaled, mlp, 0.3, cost, seed=0)
    assert other.risk(*batch).value == pytest.approx(factor * one.risk(*batch).value, rel=1e-3)
    assert other(*batch).item() == pytest.approx(factor * one(*batch).item(), rel=1e-3)


@pytest.mark.parametrize("power", [1, 1.5, 2, 3])
@pytest.mark.parametrize(("p", "dual"), [(1, math.inf), (2, 2), (3, 1.5), (math.inf, 1)])
def test_a_linear_loss_gains_the_dual_norm(p, dual, power, linear):
    x, model = torch.randn(8, 6), linear(torch.randn(6))
    cost = {"name": "norm", "p": p, "power": power}
    risk = robustify(first_output, model, 0.2, cost, seed=0).risk(x)
    assert excess(risk) == pytest.approx(0.2 * model.weight.norm(dual).item(), rel=0.03)


@pytest.mark.parametrize("criterion", [LOGISTIC, hinge])
def test_power_1_gains_the_lipschitz_constant(criterion, tensors, linear):
    x, y = tensors("breast_cancer")
    model = linear(SINKHORN[0]["coef"], SINKHORN[0]["intercept"])
    risk = robustify(criterion, model, 0.1, POWER_1, seed=0).risk(x, y)
    assert excess(risk) == pytest.approx(0.1 * model.weight.norm().item(), rel=0.02)
    assert risk.lam == pytest.approx(model.weight.norm().item(), rel=0.02)


def test_scales_fixed_features_and_a_metric(linear):
    x, coef = torch.randn(8, 4), torch.tensor([1.0, -2.0, 0.5, 3.0])
    scale, factor = torch.tensor([10, 0.1, 1, 2]), torch.randn(4, 4)
    cov = factor @ factor.T + 0.1 * torch.eye(4)
    free = torch.linalg.inv(torch.linalg.inv(cov)[:3, :3])
    metric = {"name": "mahalanobis", "cov": cov}
    for options, slope in [
        ({"scale": scale}, (coef * scale).norm()),
        ({"fixed": [1, -1]}, coef[[0, 2]].norm()),
        ({"fixed": coef > 2, "scale": scale}, (coef * scale)[:3].norm()),
        ({"cost": metric}, (coef @ cov @ coef).sqrt()),
        ({"cost": metric | {"power": 1}}, (coef @ cov @ coef).sqrt()),
        ({"cost": metric, "fixed": [3]}, (coef[:3] @ free @ coef[:3]).sqrt()),
    ]:
        worst = robustify(first_output, linear(coef), 0.2, seed=0, **options).worst_case(x)
        assert excess(worst.risk) == pytest.approx(0.2 * slope.item(), rel=0.02), options
        assert (worst.points[..., 3] == x[:, 3]).all() == ("fixed" in options)


@pytest.mark.parametrize(("p", "power"), [(2, 2), (2, 1), (1, 1), (1, 2), (math.inf, 1)])
@pytest.mark.parametrize("rho", [0.1, 0.6])
def test_bounds_against_a_conic_solver(p, power, rho, linear):
    import cvxpy as cp

    x, coef = (torch.rand(12, 6) * 1.4 - 0.2).clamp(0, 1), torch.randn(6)
    moves = cp.Variable(x.shape)
    spent = cp.sum(cp.power(cp.norm(moves, p, axis=1), power)) / 12
    limits = [moves >= -x.numpy(), moves <= 1 - x.numpy(), spent <= rho**power]
    truth = cp.Problem(cp.Maximize(cp.sum(moves @ coef.numpy()) / 12), limits).solve()
    cost = {"name": "norm", "p": p, "power": power}
    worst = robustify(first_output, linear(coef), rho, cost, seed=0, bounds=(0, 1)).worst_case(x)
    assert excess(worst.risk) == pytest.approx(truth, rel=0.05)
    assert 0 <= worst.points.min() <= worst.points.max() <= 1


def test_a_budget_that_cannot_be_spent(linear):
    x, coef = torch.rand(10, 3), torch.tensor([1.0, -1.0, 2.0])
    risk = robustify(first_output, linear(coef), 50, seed=0, bounds=(0, 1)).risk(x)
    assert (risk.value, risk.lam) == (pytest.approx(3, rel=1e-3), 0)


def test_a_constant_model_has_its_empirical_risk(linear, batch):
    risk = robustify(LOGISTIC, linear([0.0] * 5), 0.1, seed=0).risk(batch[0], torch.ones(24))
    assert risk.empirical <= risk.value == pytest.approx(math.log(2), rel=1e-5)


def quadrature(losses, prices, log_density, budget, epsilon):
    """The formula on a grid of moves, which is the last axis."""
    log_mass = log_density - special.logsumexp(log_density)
    return minimum_over_lam(
        lambda lam: (
            lam * budget
            + epsilon * special.logsumexp((losses - lam * prices) / epsilon + log_mass, -1).mean()
        )
    )


@pytest.mark.parametrize(
    ("sampler", "power", "epsilon"),
    [("normal", 1, 0.003), ("normal", 2, 0.1), ("laplace", 1, 0.1), ("laplace", 2, 0.1)],
)
def test_an_explicit_epsilon_against_quadrature(sampler, power, epsilon, linear):
    x, model = torch.randn(40, 1), linear([2.0])
    y, moves = (x[:, 0] + torch.randn(40) > 0).float(), np.linspace(-30, 30, 12001)
    losses = np.logaddexp(0, -2 * (x.numpy() + moves) * (2 * y.numpy()[:, None] - 1))
    density = (stats.norm if sampler == "normal" else stats.laplace).logpdf(moves, scale=0.4)
    truth = quadrature(losses, abs(moves) ** power, density, 0.25**power, epsilon)
    cost = {"name": "norm", "power": power}
    risk = robustify(LOGISTIC, model, 0.25, cost, sampler, epsilon, 0.4, seed=0).risk(x, y)
    assert risk.value == pytest.approx(truth, rel=0.005)


def test_a_full_covariance_against_its_closed_form(linear):
    x, coef, factor = torch.randn(10, 3), np.array([1.0, -2.0, 0.5]), np.tril(np.ones((3, 3)))
    cov, epsilon = 0.05 * factor @ factor.T, 0.02

    def dual(lam):
        precision = np.linalg.inv(cov) + 2 * lam / epsilon * np.eye(3)
        gain = coef @ np.linalg.solve(precision, coef) / (2 * epsilon)
        return lam * 0.09 + gain - epsilon / 2 * np.linalg.slogdet(cov @ precision)[1]

    sampler = {"name": "normal", "cov": cov}
    risk = robustify(first_output, linear(coef), 0.3, "norm", sampler, epsilon, seed=0).risk(x)
    assert excess(risk) == pytest.approx(minimum_over_lam(dual), rel=1e-4)


@pytest.mark.parametrize("label_cost", [0.2, 5.0])
def test_numeric_labels_move_at_their_price(label_cost, linear):
    x, y, model = torch.randn(30, 2), torch.randn(30), linear([0.6, 0.8])
    cost = {"name": "norm-label", "power": 1, "label_cost": label_cost}
    risk = robustify(nn.L1Loss(), model, 0.1, cost, seed=0).risk(x, y)
    assert excess(risk) == pytest.approx(0.1 * max(1, 1 / label_cost), rel=0.03)


@pytest.mark.parametrize(
    ("criterion", "cost"),
    [(SQUARES, POWER_1), (nn.PoissonNLLLoss(), "norm"), (SQUARES, "norm-label")],
)
def test_an_infinite_worst_case_is_named(criterion, cost, linear):
    x, y = torch.randn(20, 2), torch.rand(20)
    robust = robustify(criterion, linear([0.5, 0.5]), 0.1, cost, seed=0)
    with pytest.raises(ConvergenceError, match="grows faster than the cost"):
        robust.risk(x, y)
    with pytest.warns(UserWarning, match="moves of limited length"):
        assert robust(x, y) > criterion(robust.model(x)[:, 0], y)


def test_a_barrier_has_an_infinite_worst_case():
    robust = robustify(lambda x: -x[:, 0].relu().log(), None, 0.1, seed=0)
    with pytest.raises(ConvergenceError, match="grows faster than the cost"):
        robust.risk(1 + torch.rand(20, 1))


@pytest.mark.parametrize("cost", ["norm", POWER_1])
def test_a_formula_that_overflows_is_no_infinite_worst_case(cost, linear):
    x, model = torch.randn(40, 2), linear([1.0, -2.0])
    y = (x[:, 0] > x[:, 1]).float()
    naive = robustify(nn.SoftMarginLoss(), model, 0.1, cost, seed=0).risk(x, 2 * y - 1)
    stable = robustify(LOGISTIC, model, 0.1, cost, seed=0).risk(x, y)
    assert excess(naive) == pytest.approx(excess(stable), rel=0.02)


def test_a_steeper_piece_behind_the_row_is_found():
    x = torch.distributions.Gamma(3.0, 3**0.5).sample((200, 1))
    gaps = (x - x.quantile(0.75))[:, 0].numpy()

    def dual(lam):
        pieces = [slope * gaps + slope**2 / (4 * lam) for slope in (-0.25, 0.75)]
        return lam * 0.09 + np.maximum(*pieces).mean()

    def pinball(gap):
        return torch.maximum(-0.25 * gap, 0.75 * gap)

    robust, x = robustify(pinball, None, 0.3, seed=0), torch.tensor(gaps)
    risk = robust.risk(x)
    truth = minimum_over_lam(dual) - risk.empirical
    assert excess(risk) == pytest.approx(truth, rel=0.01)
    assert robust(x).item() - risk.empirical == pytest.approx(truth, rel=0.015)


def test_a_sharply_concave_loss_is_not_overshot():
    x = torch.linspace(-0.2, 0.2, 10)[:, None]
    robust = robustify(lambda points: -50 * points[:, 0] ** 2, None, 0.1, seed=0)
    truth = -50 * (x.square().mean().sqrt().item() - 0.1) ** 2
    assert robust.risk(x).value == pytest.approx(truth, abs=0.005)
    assert robust(x).item() == pytest.approx(truth, abs=0.01)


def test_weights_count_as_repeated_rows(mlp, batch):
    (x, y), counts = batch, torch.arange(24) % 4
    robust = robustify(nn.CrossEntropyLoss(), mlp, 0.3, seed=0)
    repeated = robust.risk(x.repeat_interleave(counts, 0), y.repeat_interleave(counts))
    assert robust.risk(x, y, counts.numpy()).value == pytest.approx(repeated.value, rel=1e-3)
    assert robust(x, y, 7.0 * counts).item() == pytest.approx(repeated.value, rel=3e-3)


@pytest.mark.parametrize("cost", ["norm", POWER_1, "norm-label"])
def test_the_worst_case_attains_the_risk_within_the_budget(cost, mlp, batch):
    robust = robustify(nn.CrossEntropyLoss(), mlp, 0.3, cost, seed=0, chunk_size=50)
    worst = robust.worst_case(*batch)
    losses = nn.functional.cross_entropy(
        mlp(worst.points).movedim(-1, 1), worst.labels, reduction="none"
    )
    assert worst.risk == robust.risk(*batch)
    torch.testing.assert_close(worst.probabilities.sum(0), torch.ones(24))
    attained = (losses * worst.probabilities).sum(0).mean().item() - worst.risk.empirical
    assert attained == pytest.approx(excess(worst.risk), rel=0.02)
    spent = (worst.costs * worst.probabilities).sum(0).mean().item()
    assert spent == pytest.approx(worst.risk.budget, rel=0.01)


def test_gradients_match_the_closed_form(linear):
    x, y, model = torch.randn(200, 3), torch.randn(200), linear([1.0, -1.0, 0.5])
    truth = (SQUARES(model(x)[:, 0], y).sqrt() + 0.3 * model.weight.norm()) ** 2
    robust = robustify(SQUARES, model, 0.3, seed=0)
    expected = torch.autograd.grad(truth, model.weight)
    for risk in (robust(x, y), robust.solved(x, y)):
        torch.testing.assert_close(
            torch.autograd.grad(risk, model.weight), expected, rtol=0.01, atol=0
        )
    assert robust.solved(x, y).item() == pytest.approx(robust.risk(x, y).value, rel=1e-6)


def test_compute_is_the_plain_formula(mlp, batch):
    x, y = batch
    zeta, labels = make_sampler("normal-bernoulli", x, y, 0.3, sigma=0.1, seed=0).sample(7)
    robust = robustify(nn.CrossEntropyLoss(), mlp, 0.3, "norm-label", epsilon=0.2)
    lam = torch.tensor(1.5, requires_grad=True)
    losses = nn.functional.cross_entropy(mlp(zeta).movedim(-1, 1), labels, reduction="none")
    prices = (zeta - x).square().sum(-1) + (labels != y)
    truth = lam * 0.09 + 0.2 * ((losses - lam * prices) / 0.2).exp().mean(0).log().mean()
    value, leaves = robust.compute(x, y, zeta, labels, lam), [lam, *mlp.parameters()]
    torch.testing.assert_close(value, truth)
    torch.testing.assert_close(
        torch.autograd.grad(value, leaves), torch.autograd.grad(truth, leaves)
    )


def test_the_risk_curve_rises_from_the_empirical_risk(mlp, batch):
    curve = risk_curve(nn.CrossEntropyLoss(), mlp, *batch, [0, 0.1, 0.5, 1])
    assert [point.rho for point in curve] == [0, 0.1, 0.5, 1]
    assert curve[0].value == pytest.approx(nn.CrossEntropyLoss()(mlp(batch[0]), batch[1]).item())
    assert (np.diff([point.value for point in curve]) > 0).all()
