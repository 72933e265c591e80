import cvxpy as cp
import numpy as np
import pytest
from scipy.stats import wasserstein_distance

from wdro_core import make_loss, make_regularizer, solve
from wdro_core.testing import assert_conforms


def test_it_conforms():
    assert_conforms("loss", "ordinal-wasserstein")


def test_the_value_is_scipys_distance():
    places, (f, fdes) = [0, 1, 4, 6], np.random.default_rng(0).dirichlet(np.ones(4), 2)
    value = make_loss("ordinal-wasserstein", fdes, places).value(f)
    assert value == pytest.approx(wasserstein_distance(places, places, f, fdes))


@pytest.mark.parametrize("scale", [0.05, 0.3, 5])
def test_the_weights_are_cvxpys(scale):
    rng = np.random.default_rng(0)
    F, fdes = np.eye(6)[:, rng.integers(6, size=60)], rng.dirichlet(np.full(6, 3))
    prior = np.full(60, 1 / 60)
    loss = make_loss("ordinal-wasserstein", fdes, scale=scale)
    weights = solve(F, [loss], make_regularizer("kl", prior)).weights

    w = cp.Variable(60)
    objective = scale * cp.norm1(cp.cumsum(F @ w - fdes)) + cp.sum(cp.rel_entr(w, prior))
    cp.Problem(cp.Minimize(objective), [cp.sum(w) == 1]).solve(cp.CLARABEL)
    np.testing.assert_allclose(weights, w.value, rtol=1e-3)
