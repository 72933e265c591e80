"""One contender of estimators.py. Each imports only what its own environment has."""

import sys

import numpy as np
from divergences import dro_module
from harness import best_time, report


def frame_of(codes):
    import pandas as pd

    return pd.DataFrame(codes).add_prefix("c").astype("category")


def wdro(y, X=None, codes=None, kind="logistic", patience=5, **options):
    from wdro_core import estimators

    kinds = {
        "logistic": estimators.RobustLogisticRegression,
        "linear": estimators.RobustLinearRegression,
        "svc": estimators.RobustSVC,
        "quantile": estimators.RobustQuantileRegressor,
    }
    X = frame_of(codes) if X is None else X
    seconds, model = best_time(lambda: kinds[kind](**options).fit(X, y), 20, patience)
    report(
        seconds=seconds,
        coef=model.coef_.tolist(),
        intercept=np.ravel(model.intercept_).tolist(),
        risk=model.robust_risk_,
        steps=model.n_iter_,
        gap=model.optimality_gap_,
    )


def wdro_portfolio(X, rho):
    from wdro_core.estimators import RobustPortfolio

    seconds, model = best_time(lambda: RobustPortfolio(rho, standardize=False).fit(X), 20)
    report(seconds=seconds, coef=model.weights_.tolist(), risk=model.robust_risk_)


def sklearn(y, X=None, codes=None, kind="logistic", patience=5):
    from sklearn.linear_model import LinearRegression, LogisticRegression, QuantileRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.svm import LinearSVC

    kinds = {
        "logistic": LogisticRegression(),
        "linear": LinearRegression(),
        "svc": LinearSVC(loss="hinge"),
        "quantile": QuantileRegressor(alpha=0, solver="highs-ipm"),
    }
    model = kinds[kind]
    if X is None:
        X, model = frame_of(codes), make_pipeline(OneHotEncoder(), model)
    report(seconds=best_time(lambda: model.fit(X, y), 20, patience)[0])


def dro(X, y, rho, label_cost):
    module = dro_module("linear_model.wasserstein_dro")
    model = module.WassersteinDRO(X.shape[1], model_type="logistic")
    model.update({"eps": rho, "p": 2, "kappa": label_cost})
    seconds, fitted = best_time(lambda: model.fit(X, 2 * y - 1), 3)
    report(
        seconds=seconds, coef=fitted["theta"], intercept=float(fitted["b"]), risk=model.robust_obj
    )


def skwdro(X, y, rho):
    from skwdro.linear_models import LogisticRegression

    seconds, model = best_time(lambda: LogisticRegression(rho=rho).fit(X, y), 1)
    coef, intercept = (np.ravel(part).tolist() for part in (model.coef_, model.intercept_))
    report(seconds=seconds, coef=coef, intercept=intercept)


def skfolio(X, rho):
    from skfolio.optimization import DistributionallyRobustCVaR

    model = DistributionallyRobustCVaR(wasserstein_ball_radius=rho)
    seconds, _ = best_time(lambda: model.fit(X), 3)
    report(seconds=seconds, coef=model.weights_.tolist(), risk=model.problem_values_["objective"])


if __name__ == "__main__":
    contenders = (wdro, wdro_portfolio, sklearn, dro, skwdro, skfolio)
    contender = {function.__name__: function for function in contenders}[sys.argv[1]]
    saved = np.load(sys.argv[2])
    contender(**{name: value if value.ndim else value.item() for name, value in saved.items()})
