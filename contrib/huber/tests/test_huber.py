import cvxpy as cp
import numpy as np

from wdro_core import make_loss, make_regularizer, solve
from wdro_core.testing import assert_conforms


def test_it_conforms():
    assert_conforms("loss", "huber")


def test_the_weights_are_cvxpys():
    rng = np.random.default_rng(0)
    F, fdes, prior = rng.normal(size=(3, 40)), np.array([0.02, 0.1, 3.0]), np.full(40, 1 / 40)
    loss = make_loss("huber", fdes, delta=0.05, scale=6)
    weights = solve(F, [loss], make_regularizer("kl", prior)).weights

    w = cp.Variable(40)
    objective = 6 * cp.sum(cp.huber(F @ w - fdes, 0.05)) / 2 + cp.sum(cp.rel_entr(w, prior))
    cp.Problem(cp.Minimize(objective), [cp.sum(w) == 1]).solve(cp.CLARABEL)
    np.testing.assert_allclose(weights, w.value, rtol=1e-3)
