"""A regularizer with only `prox` has the slopes and the replicates of one with every hook."""

import numpy as np
import pytest
from reference import schools
from weighting_cases import STYPE

from wdro_core import make_regularizer, weigh
from wdro_core.convex import distance_from_prox

TABLE = schools("apiclus1").assign(pair=lambda table: np.arange(len(table)) // 2)
SOFT = {"column": "api99", "mean": 650, "loss": {"name": "least-squares", "diag_weight": 0.02}}
SPECS = {"kl": {}, "chi-square": {}, "logit": {"lower": 0.2, "upper": 3.0}}


def only_prox(name):
    class OnlyProx:
        def __init__(self, prior):
            self._whole = make_regularizer(name, prior=prior, **SPECS[name])

        def prox(self, w, lam):
            return self._whole.prox(w, lam)

    return OnlyProx


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("options", [{}, {"weight_bounds": (18, 70)}, {"same_within": "pair"}])
def test_standard_errors_do_not_depend_on_the_hooks(name, options):
    hooked, bare = (
        weigh(TABLE, [STYPE, SOFT], "pw", regularizer, **options)
        for regularizer in ({"name": name} | SPECS[name], only_prox(name))
    )
    assert (hooked.method, bare.method) == ("dual", "admm")
    (expected,), (found,) = hooked.calibrations, bare.calibrations
    np.testing.assert_allclose(found.slopes(), expected.slopes(), rtol=1e-3)
    factors = np.random.default_rng(0).choice([0, 1, 1, 1, 1, 1, 2], 92).repeat(2)[:183] * 1.0
    np.testing.assert_allclose(found.recalibrate(factors), expected.recalibrate(factors), rtol=1e-4)
    assert bare.mean("api00").se == pytest.approx(hooked.mean("api00").se, rel=1e-4)


def test_a_flat_regularizer_still_has_replicates_that_meet_the_targets():
    (calibration,) = weigh(TABLE, [STYPE, SOFT], "pw", "zero").calibrations
    weights = calibration.recalibrate(1.0 * (TABLE["dnum"] != TABLE["dnum"][0]).to_numpy())
    assert weights @ (TABLE["stype"] == "H") == pytest.approx(755)
    assert weights @ TABLE["api99"] / 6194 == pytest.approx(650, rel=1e-5)


def test_a_prox_gives_the_calibration_function():
    prior, scores = np.array([0.1, 0.2, 0.3, 0.4]), np.array([0.5, 1.0, 1.2, 2.0])
    ratios, slopes = distance_from_prox(only_prox("kl")(prior), prior, prior).ratio(scores)
    np.testing.assert_allclose([ratios, slopes], [np.exp(scores - 1)] * 2, rtol=1e-3)


def test_a_regularizer_that_ties_rows_together_gets_its_tangent():
    class OnSimplex:
        """The chi-square distance from equal weights, confined to weights that sum to 1."""

        def prox(self, w, lam):
            return 1 / len(w) + (w - w.mean()) / (1 + lam * len(w))

    tied, plain = (weigh(TABLE, [STYPE, SOFT], regularizer=r) for r in (OnSimplex, "chi-square"))
    assert tied.mean("api00").se == pytest.approx(plain.mean("api00").se, rel=1e-2)
