"""Divergences written out for cvxpy, and plugins that have only some of the hooks."""

from string import Template

import cvxpy as cp
import numpy as np
from environments import ROOT

from wdro_core import make_regularizer

TIGHT = {"solver": "CLARABEL", "tol_gap_abs": 1e-9, "tol_gap_rel": 1e-9, "tol_feas": 1e-9}


def generated():
    """The class that `wdro new-plugin regularizer` writes."""
    path = ROOT / "wdro_core/src/wdro_core/cli/plugin_templates/regularizer.txt"
    names = {}
    exec(Template(path.read_text()).substitute(name="mine", Class="Mine"), names)
    return names["Mine"]


class ProxOnlyKL:
    def __init__(self, prior):
        self._kl = make_regularizer("kl", prior)

    def prox(self, w, lam):
        return self._kl.prox(w, lam)

    def value(self, w):
        return self._kl.value(w)


class TotalVariation:
    def __init__(self, prior):
        self.prior = prior

    def prox(self, w, lam):
        return w - np.clip(w - self.prior, -lam / 2, lam / 2)

    def value(self, w):
        return np.abs(w - self.prior).sum() / 2


class Euclidean:
    """‖w − prior‖, which both ties rows together and has a corner."""

    def __init__(self, prior):
        self.prior = prior

    def prox(self, w, lam):
        return w - (w - self.prior) * lam / max(self.value(w), lam)

    def value(self, w):
        return np.linalg.norm(w - self.prior)


class Coupled:
    """n/2 · (‖d‖² + (Σ of the first half of d)²) for d = w − prior, which ties rows together."""

    def __init__(self, prior):
        half = np.arange(len(prior)) < len(prior) // 2
        self.prior, self.form = prior, len(prior) * (np.eye(len(prior)) + np.outer(half, half))

    def prox(self, w, lam):
        return self.prior + np.linalg.solve(np.eye(len(w)) + lam * self.form, w - self.prior)

    def value(self, w):
        return (w - self.prior) @ self.form @ (w - self.prior) / 2


def kl(w, q):
    return cp.sum(cp.rel_entr(w, q))


def logit(w, q):
    return (kl(w - q / 2, q / 2) + kl(3 * q - w, 2 * q)) / 2.5


def chi_square(w, q):
    return cp.sum_squares(cp.multiply(w - q, q**-0.5)) / 2


# Each is a divergence, its radius, and the constraints on shares w around a prior q.
CASES = {
    "kl": ("kl", 0.1, lambda w, q: [kl(w, q) <= 0.1]),
    "wide kl": ("kl", 2.5, lambda w, q: [kl(w, q) <= 2.5]),
    "limited kl": (
        {"name": "kl", "limit": 2},
        0.15,
        lambda w, q: [kl(w, q) <= 0.15, w <= 2 * q, w >= q / 2],
    ),
    "chi-square": ("chi-square", 0.8, lambda w, q: [chi_square(w, q) <= 0.8]),
    "logit": ({"name": "logit", "lower": 0.5, "upper": 3}, 0.1, lambda w, q: [logit(w, q) <= 0.1]),
    "entropy": ("entropy", -1.0, lambda w, q: [cp.sum(cp.entr(w)) >= 1.0]),
    "cvar": ({"name": "cvar", "share": 0.3}, None, lambda w, q: [w <= q / 0.3]),
    "generated": (generated(), 0.3, lambda w, q: [len(q) / 2 * cp.sum_squares(w - q) <= 0.3]),
    "prox-only kl": (ProxOnlyKL, 0.2, lambda w, q: [kl(w, q) <= 0.2]),
    "total variation": (TotalVariation, 0.2, lambda w, q: [cp.norm1(w - q) <= 0.4]),
    "euclidean": (Euclidean, 0.2, lambda w, q: [cp.norm2(w - q) <= 0.2]),
    "coupled": (Coupled, 0.3, lambda w, q: [cp.quad_form(w - q, Coupled(q).form) <= 0.6]),
}


def worst_mean(losses, constraints, weights, groups=None):
    prior = weights / weights.sum()
    if groups is not None:
        totals = np.bincount(groups, prior)
        losses, prior = np.bincount(groups, prior * losses) / totals, totals
    w = cp.Variable(len(prior), nonneg=True)
    program = cp.Problem(cp.Maximize(w @ losses), [cp.sum(w) == 1, *constraints(w, prior)])
    return program.solve(**TIGHT)
