import pytest
import torch
from scipy import stats

from wdro_core import make_sampler, robustify
from wdro_core.testing import assert_conforms


def test_it_conforms():
    assert_conforms("sampler", "student-t")


def test_the_draws_are_students():
    sampler = make_sampler("student-t", torch.full((1, 1), 2.0), sigma=0.5, df=3, seed=0)
    draws = sampler.sample(20_000)[0].flatten()
    assert stats.kstest(draws, stats.t(3, loc=2, scale=0.5).cdf).pvalue > 0.01


def test_the_risk_of_a_linear_model_is_the_closed_form():
    stream = torch.Generator().manual_seed(0)
    x, noise = torch.randn(100, 5, generator=stream), torch.randn(100, generator=stream)
    coef = torch.linspace(-1, 1, 5)
    robust = robustify(
        lambda fit, y: (fit - y) ** 2, lambda x: x @ coef, 0.2, sampler="student-t", seed=0
    )
    worst = (noise.square().mean().sqrt() + 0.2 * coef.norm()) ** 2
    assert robust.risk(x, x @ coef + noise).value == pytest.approx(float(worst), rel=0.01)
