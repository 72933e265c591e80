"""The models that jobs, commands and saved files can name. Listing them needs no scikit-learn."""

from typing import NamedTuple


class LinearModel(NamedTuple):
    """`estimator` is the name of its class in `wdro_core.estimators`."""

    estimator: str
    description: str
    takes_label: bool = True


LINEAR_MODELS = {
    "logistic": LinearModel("RobustLogisticRegression", "logistic regression"),
    "svc": LinearModel("RobustSVC", "support vector classifier"),
    "linear": LinearModel("RobustLinearRegression", "linear regression"),
    "quantile": LinearModel("RobustQuantileRegressor", "quantile regression"),
    "portfolio": LinearModel("RobustPortfolio", "portfolio", False),
    "newsvendor": LinearModel("RobustNewsvendor", "decision on how much to order", False),
}
BOOSTED_MODELS = {
    "boosted-classifier": ("histogram_learner", True),
    "boosted-regressor": ("histogram_learner", False),
    "lightgbm-classifier": ("lightgbm_learner", True),
    "lightgbm-regressor": ("lightgbm_learner", False),
}
"""Those that go through `Robust`: what makes each one's learner, and whether it classifies."""
