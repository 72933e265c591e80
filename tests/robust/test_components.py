"""The built-in samplers and costs, and the base classes."""

import math
import pickle

import pytest
import torch
from torch.distributions import Normal

from wdro_core import InputError, LabeledSampler, make_cost, make_sampler

COV = torch.tensor([[2.0, 0.8], [0.8, 1.0]])


def test_mixed_features_flip_with_probability_p():
    xi, labels = torch.ones(100, 13, dtype=torch.long), torch.ones(100, 1, dtype=torch.long)
    sampler = make_sampler("mixed-features", xi, labels, 3, 10, 0.1, sigma=0.1, seed=0)
    assert [part.shape for part in sampler.sample(10)] == [(10, 100, 13), (10, 100, 1)]
    zeta, drawn = sampler.sample(200)
    assert zeta[..., :3].std() == pytest.approx(0.1, rel=0.02)
    for discrete in (zeta[..., 3:], drawn):
        assert set(discrete.unique().tolist()) == {-1, 1}
        assert (discrete < 0).float().mean() == pytest.approx(0.1, rel=0.05)
    assert (zeta[..., 3:5] < 0).all(-1).float().mean() == pytest.approx(0.01, rel=0.2)


@pytest.mark.parametrize("cold", [0, -1])
def test_groups_and_classes_move_to_other_valid_levels(cold):
    xi, labels = torch.tensor([[0.3, cold, 1, cold, cold]]), torch.tensor([2])
    sampler = make_sampler("mixed-features", xi, labels, 1, p=0.3, groups=[4], n_classes=4, seed=0)
    zeta, drawn = sampler.sample(20_000)
    assert (zeta[..., 1:].sort(-1).values == torch.tensor([cold] * 3 + [1])).all()
    for levels, present in ((zeta[:, 0, 1:].argmax(-1), 1), (drawn[:, 0], 2)):
        expected = torch.full((4,), 0.1).index_fill(0, torch.tensor(present), 0.7)
        torch.testing.assert_close(levels.bincount() / 20_000, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "form", [{"cov": COV}, {"prec": COV.inverse()}, {"tril": torch.linalg.cholesky(COV)}]
)
@pytest.mark.parametrize(
    "name", ["normal", "normal-id", "normal-normal", "normal-bernoulli", "mixed-features"]
)
def test_every_form_of_the_covariance_survives_recentring(name, form):
    xi, labels = torch.zeros(1, 2 + (name == "mixed-features")), torch.ones(1)
    arguments = {"normal": (), "mixed-features": (labels, 2)}.get(name, (labels,))
    sampler = make_sampler(name, xi, *arguments, **form, seed=0)
    sampler.reset_mean(xi.double() + 1, labels.double())
    zeta = sampler.sample(20_000)[0][:, 0, :2]
    torch.testing.assert_close(zeta.T.cov(), COV.double(), atol=0.06, rtol=0)
    torch.testing.assert_close(zeta.mean(0), torch.ones(2).double(), atol=0.04, rtol=0)


def test_laplace_draws():
    zeta, labels = make_sampler("laplace", torch.zeros(100, 2), sigma=0.5, seed=0).sample(500)
    assert labels is None
    assert zeta.abs().mean() == pytest.approx(0.5, rel=0.02)
    assert zeta.std() == pytest.approx(0.5 * math.sqrt(2), rel=0.02)


def test_cost_samplers_draw_from_the_costs_own():
    xi, labels = torch.zeros(50, 2), torch.ones(50)
    metric = {"name": "mahalanobis", "cov": COV}
    zeta, none = make_sampler("no-labels-cost", metric, xi, 0.5, 0).sample(400)
    assert none is None
    torch.testing.assert_close(zeta.reshape(-1, 2).T.cov(), COV / 4, atol=0.02, rtol=0)
    assert (make_sampler("labeled-cost", "norm", xi, labels, 0.5).sample(9)[1] == 1).all()
    assert (make_sampler("labeled-cost", "norm-label", xi, labels, 0.5, 0).sample(9)[1] == -1).any()


class Custom(LabeledSampler):
    def __init__(self, xi, xi_labels, seed=None):
        super().__init__(Normal(xi, 1), Normal(xi_labels, 1), seed)

    def reset_mean(self, xi, xi_labels):
        self.data_sampler, self.labels_sampler = Normal(xi, 1), Normal(xi_labels, 1)

    def sample_labels(self, n_samples):
        return torch.randn(n_samples, *self.labels_sampler.mean.shape)


def test_a_subclass_draws_from_a_private_stream():
    xi, before = torch.zeros(3, 1), torch.get_rng_state()
    sampler = Custom(xi, xi, seed=4)
    first = sampler.sample(2)
    copied = pickle.loads(pickle.dumps(sampler))
    sampler.reset_mean(xi, xi)
    second = sampler.sample(2)
    assert torch.equal(torch.get_rng_state(), before)
    assert len(torch.cat([*first, *second]).unique()) == 24
    torch.testing.assert_close(Custom(xi, xi, seed=4).sample(2), first)
    torch.testing.assert_close(copied.sample(2), second)


MIXED = {"name": "mixed", "n_continuous_features": 2, "groups": [2, 1]}


@pytest.mark.parametrize(
    ("spec", "labels", "price"),
    [
        ("norm", (1, 1), 31),
        ({"name": "norm", "p": 1, "power": 1}, (1, 1), 11),
        ({"name": "norm", "p": math.inf}, (1, 1), 16),
        ("norm", (1, -1), math.inf),
        ({"name": "norm-label", "label_cost": 3}, (1.0, -1.0), 34),
        ({"name": "norm-label", "label_cost": 3}, (0, 7), 34),
        ({"name": "norm-label", "label_cost": 3}, (0.5, 2.5), 37),
        ({"name": "norm-label", "labels": "numeric"}, (0, 7), 38),
        ({"name": "mahalanobis", "cov": 4 * torch.eye(5)}, (1, 1), 31 / 4),
        (MIXED, (1, 1), 27),
        (MIXED, (1, 0), math.inf),
        (MIXED | {"category_cost": [10, 100], "label_cost": 1000, "power": 1}, (1, 0), 1115),
    ],
)
def test_prices(spec, labels, price):
    xi, zeta = torch.tensor([[0.0, 0, 1, 0, 1]]), torch.tensor([[[3.0, 4, 0, 1, -1]]])
    found = make_cost(spec).cost(xi, zeta, torch.tensor([labels[0]]), torch.tensor([[labels[1]]]))
    torch.testing.assert_close(found, torch.tensor([[float(price)]]))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"sigma": 1, "cov": COV}, "once, not as both sigma and cov"),
        ({"sigma": -1}, "not negative"),
        ({"cov": torch.ones(2, 2)}, "positive definite"),
        ({"tril": COV}, "lower-triangular"),
        ({"cov": torch.eye(3)}, "square matrix over their last axis"),
        ({"p": 1.5}, "is a probability"),
        ({"n_discrete_features": 5}, "2 continuous and 5 discrete"),
        ({"groups": [2]}, "exactly one 1"),
        ({"n_continuous_features": 1}, r"coded in \[−1, 1\]"),
        ({"n_classes": 2}, "from 0 to 1"),
    ],
)
def test_bad_parameters_are_named(parameters, message):
    xi, labels = torch.tensor([[0.0, 5, 0, 0]]), torch.tensor([2])
    with pytest.raises(InputError, match=message):
        make_sampler("mixed-features", xi, labels, **{"n_continuous_features": 2} | parameters)
