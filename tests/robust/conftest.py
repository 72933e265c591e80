import pandas as pd
import pytest
import torch
from reference import robust_data
from torch import nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def tensors():
    """Load a reference data set, with its categories one-hot."""

    def load(name, dtype=torch.float32):
        features, target = robust_data(name)
        x = pd.get_dummies(features).to_numpy(dtype=float)
        return torch.tensor(x, dtype=dtype), torch.tensor(target, dtype=dtype)

    return load


@pytest.fixture
def linear():
    """Make a linear model with given coefficients."""

    def make(coef, intercept=0.0, dtype=torch.float32):
        model = nn.Linear(len(coef), 1, dtype=dtype)
        model.weight.data[0], model.bias.data[0] = torch.as_tensor(coef, dtype=dtype), intercept
        return model

    return make


@pytest.fixture
def mlp():
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3))


@pytest.fixture
def batch():
    """Rows and classes for `mlp`."""
    return torch.randn(24, 5), torch.arange(24) % 3
