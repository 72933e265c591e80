"""The numerical side of the estimators: arrays in, coefficients and worst cases out."""

from wdro_core.estimators._engine._adversary import Attack, attack
from wdro_core.estimators._engine._cuts import minimax
from wdro_core.estimators._engine._descent import descend
from wdro_core.estimators._engine._losses import Logistic, RowLoss, Squares, TwoPiece
from wdro_core.estimators._engine._minimax import row_losses, under_weights
from wdro_core.estimators._engine._multinomial import attack_multinomial, solve_multinomial
from wdro_core.estimators._engine._orders import Products
from wdro_core.estimators._engine._problem import Allocation, Ball, LinearScore, Polytope, Problem
from wdro_core.estimators._engine._solve import RobustFit, solve
from wdro_core.estimators._engine._tolerances import CLOSE, ROUNDING, certified

__all__ = [
    "CLOSE",
    "ROUNDING",
    "Allocation",
    "Attack",
    "Ball",
    "LinearScore",
    "Logistic",
    "Polytope",
    "Problem",
    "Products",
    "RobustFit",
    "RowLoss",
    "Squares",
    "TwoPiece",
    "attack",
    "attack_multinomial",
    "certified",
    "descend",
    "minimax",
    "row_losses",
    "solve",
    "solve_multinomial",
    "under_weights",
]
