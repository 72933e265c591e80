import math

import pytest
import torch
from scipy.optimize import linprog

from wdro_core import InputError, make_cost, robustify
from wdro_core.testing import assert_conforms

GRADES = {"grade": ["a", "b", "c"]}
PRICES = {"grade": {"a": {"b": 0.5, "c": 4.0}, "c": {"a": math.inf}}}


def test_it_conforms():
    assert_conforms("cost", "level-prices")


def test_each_change_has_its_own_price():
    cost, levels = make_cost("level-prices", 0, GRADES, PRICES), torch.eye(3)
    table = cost.cost(levels, levels[:, None].expand(3, 3, 3), None, None).T
    assert table.tolist() == [[0, 0.5, 4], [1, 0, 1], [math.inf, 1, 0]]


def test_a_misspelt_level_is_named():
    with pytest.raises(InputError, match="'a' to 'x' is not a change of grade"):
        make_cost("level-prices", 0, GRADES, {"grade": {"a": {"x": 1}}})


@pytest.mark.parametrize("rho", [0.3, 0.9])
def test_the_risk_is_that_of_the_best_transport_plan(rho):
    harm = torch.tensor([0.0, 1.0, 3.0])
    cost = make_cost("level-prices", 0, GRADES, PRICES)
    robust = robustify(lambda x: x @ harm, None, rho, cost=cost, sampler="mixed-features", seed=0)
    plan = linprog(
        -harm.repeat(3),
        A_ub=[[0, 0.5, 4, 1, 0, 1, 1e6, 1, 0]],
        b_ub=[rho**2],
        A_eq=torch.eye(3).repeat_interleave(3, dim=1),
        b_eq=[1 / 3] * 3,
    )
    assert robust.risk(torch.eye(3), None).value == pytest.approx(-plan.fun, rel=0.01)
