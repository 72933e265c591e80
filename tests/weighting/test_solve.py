"""`solve` on matrices, with built-in components and with ones that have only a prox."""

import cvxpy as cp
import numpy as np
import pytest
from scipy import sparse
from weighting_cases import Ball, Exact, absolute, failure

from wdro_core import (
    ConvergenceError,
    InfeasibleError,
    InputError,
    PluginError,
    make_loss,
    make_regularizer,
    solve,
    weigh,
)

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")

N = 80
RNG = np.random.default_rng(3)
LEVELS = RNG.integers(4, size=N)
F = np.vstack([np.arange(4)[:, None] == LEVELS, RNG.normal(2, 1, (2, N))])
SHARES, MEANS = np.array([0.1, 0.2, 0.3, 0.4]), np.array([2.2, 1.9])
PRIOR = RNG.dirichlet(np.full(N, 5.0))


Absolute = absolute(0.3)


class CappedRidge:
    """Σ w² / 2, with w ≤ cap."""

    def __init__(self, cap=0.03):
        self.cap = cap

    def prox(self, w, lam):
        return np.minimum(w / (1 + lam), self.cap)


@pytest.mark.parametrize("as_matrix", [np.asarray, sparse.csr_matrix, sparse.coo_array])
@pytest.mark.parametrize("method", ["auto", "admm"])
@pytest.mark.parametrize("name", ["kl", "entropy", "chi-square"])
def test_optimum_objective_and_gap(convex, name, method, as_matrix):
    w = cp.Variable(N, nonneg=True)
    cost = 0.2 * convex.regularizer({"name": name}, w, PRIOR)[0]
    cost += cp.sum(cp.rel_entr(F[:4] @ w, SHARES)) + 4.5 * cp.square(F[5] @ w - 1.5)
    least = convex.minimum(cost, [cp.sum(w) == 1, cp.abs(F[4] @ w - 2.4) <= 0.1])
    losses = [
        make_loss("kl", SHARES),
        {"name": "inequality", "fdes": 2.4, "lower": -0.1, "upper": 0.1},
        make_loss("least-squares", 1.5, 3),
    ]
    regularizer = name if name == "entropy" else make_regularizer(name, PRIOR)
    solution = solve(as_matrix(F), losses, regularizer, 0.2, method)
    assert (solution.status, solution.method) == ("optimal", method.replace("auto", "dual"))
    np.testing.assert_allclose(solution.weights, w.value, rtol=1e-3, atol=1e-6)
    assert solution.weights.sum() == pytest.approx(1, abs=1e-10)
    assert solution.objective == pytest.approx(least, abs=1e-7)
    assert 0 <= solution.gap < 1e-6
    assert max(solution.primal_residual, solution.dual_residual) < 1e-6


@pytest.mark.parametrize("method", ["dual", "admm"])
def test_losses_with_only_a_prox_run_on_both_methods(convex, method):
    w = cp.Variable(N, nonneg=True)
    cost = cp.sum(cp.rel_entr(w, PRIOR)) + 0.3 * cp.norm1(F[:4] @ w - SHARES)
    convex.minimum(cost, [cp.sum(w) == 1, cp.norm(F[4:] @ w - MEANS) <= 0.05])
    solution = solve(F, [Absolute(SHARES), Ball(MEANS)], make_regularizer("kl", PRIOR), 1, method)
    np.testing.assert_allclose(solution.weights, w.value, rtol=2e-4)
    assert solution.objective is None
    assert solution.gap is None


def test_a_regularizer_with_only_a_prox_meets_hard_targets_to_rounding(convex):
    w = cp.Variable(N, nonneg=True)
    convex.minimum(cp.sum_squares(N * w), [F @ w == np.r_[SHARES, MEANS], w <= 0.03])
    solution = solve(F, [Exact(SHARES), Exact(MEANS)], CappedRidge())
    np.testing.assert_allclose(solution.weights, w.value, atol=1e-6)
    np.testing.assert_allclose(solution.averages, np.r_[SHARES, MEANS], atol=1e-10)
    assert solution.weights.max() == pytest.approx(0.03, rel=1e-9)
    with pytest.raises(PluginError, match=r'method="dual" needs the hooks ratio.*CappedRidge'):
        solve(F[:4], [Exact(SHARES)], CappedRidge(), method="dual")


def test_a_regularizer_that_rules_out_the_targets_raises(monkeypatch):
    monkeypatch.setattr("wdro_core.weighting._solver._admm.MAX_ITERATIONS", 500)
    with pytest.raises(ConvergenceError, match="CappedRidge"):
        solve(F[:4], [Exact(SHARES)], CappedRidge(cap=1.01 / N))


def test_third_party_components_mix_in_weigh():
    table = {"level": LEVELS, "x": F[4], "home": np.arange(N) // 2}
    targets = [
        {"column": "level", "totals": dict(enumerate(800 * SHARES)), "loss": Exact},
        {"column": "x", "mean": 2.2, "loss": Absolute},
    ]
    result = weigh(table, targets, regularizer=CappedRidge(1), same_within="home")
    np.testing.assert_allclose(np.bincount(LEVELS, result.weights), 800 * SHARES, rtol=1e-10)
    np.testing.assert_array_equal(result.weights[::2], result.weights[1::2])
    error = failure(table, targets, ratio_bounds=(0.9, 1.1))
    assert error.conflict == ("level",)


def test_zero_regularizer_reaches_the_least_loss(convex):
    w = cp.Variable(N, nonneg=True)
    least = convex.minimum(cp.sum_squares(F[4:] @ w - [5, 5]) / 2, [F[:4] @ w == SHARES])
    solution = solve(F, [make_loss("equality", SHARES), make_loss("least-squares", [5, 5])], "zero")
    assert solution.objective == pytest.approx(least, rel=1e-6)


def test_boolean_regularizer_returns_k_rows_or_raises():
    solution = solve(F[:4], [make_loss("kl", SHARES)], make_regularizer("boolean", 20))
    assert solution.status == "heuristic"
    np.testing.assert_allclose(np.sort(solution.weights), [0] * 60 + [0.05] * 20)
    np.testing.assert_allclose(solution.averages, SHARES, atol=0.051)  # a row at most
    with pytest.raises(ConvergenceError, match="select"):
        solve(F[:4], [make_loss("equality", SHARES)], make_regularizer("boolean", 7))


@pytest.mark.parametrize("method", ["dual", "admm"])
def test_rows_of_very_different_scale_and_offset(method):
    scale, shift = np.array([[1e9], [1e-6]]), np.array([[0], [1e-2]])
    plain = solve(F[4:], [make_loss("equality", MEANS)], "kl")
    wanted = MEANS * scale[:, 0] + shift[:, 0]
    scaled = solve(F[4:] * scale + shift, [make_loss("equality", wanted)], "kl", method=method)
    np.testing.assert_allclose(scaled.weights, plain.weights, rtol=1e-5)


def test_a_loss_without_fdes_takes_the_rows_left():
    solution = solve(F[:5], ["entropy", make_loss("equality", 2.0)], "entropy", lam=1e-5)
    np.testing.assert_allclose(solution.averages, [0.25] * 4 + [2], atol=1e-4)


@pytest.mark.parametrize("method", ["dual", "admm"])
def test_infeasible_losses_are_named_by_position(method):
    with pytest.raises(InfeasibleError, match=r"losses\[1\]") as caught:
        solve(F[:5], [Exact(SHARES), make_loss("equality", 50)], "entropy", method=method)
    highest = SHARES @ [F[4, level == LEVELS].max() for level in range(4)]
    np.testing.assert_allclose(caught.value.nearest, [*SHARES, highest], atol=1e-8)


class Broken(Exact):
    def prox(self, f, lam):
        return f * np.nan


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((F.T, [Exact(SHARES)], "kl"), InputError, "F has 80 rows"),
        ((F[:4] * np.nan, [Exact(SHARES)], "kl"), InputError, "not finite"),
        ((F, ["entropy", "entropy"], "kl"), InputError, "sizes"),
        ((F[:4], [Exact(SHARES)], make_regularizer("kl", [1, 2])), InputError, "2 entries"),
        ((F[:4], [Exact(SHARES)], "kl", 0), InputError, "lam"),
        ((F[:4], [Exact(SHARES)], "kl", 1, "newton"), InputError, "method"),
        ((F[:4], [Broken(SHARES)], "kl"), PluginError, "Broken.prox"),
    ],
)
def test_bad_arguments_are_named(arguments, error, cause):
    with pytest.raises(error, match=cause):
        solve(*arguments)
