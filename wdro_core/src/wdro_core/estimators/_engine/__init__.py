"""The numerical side of the estimators: arrays in, coefficients and worst cases out."""

from wdro_core.estimators._engine._adversary import Attack, attack
from wdro_core.estimators._engine._cuts import minimax
from wdro_core.estimators._engine._descent import descend
from wdro_core.estimators._engine._losses import Logistic, RowLoss, Squares, TwoPiece
from wdro_core.estimators._engine._minimax import row_losses, under_weights
from wdro_core.estimators._engine._multinomial import attack_multinomial, solve_multinomial
from wdro_core.estimators._engine._orders import Products
from wdro_core.estimators._engine._problem import Allocation, Ball, Coefficients, Polytope, Problem
from wdro_core.estimators._engine._solve import Solution, certified, solve

__all__ = [
    "Allocation",
    "Attack",
    "Ball",
    "Coefficients",
    "Logistic",
    "Polytope",
    "Problem",
    "Products",
    "RowLoss",
    "Solution",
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
