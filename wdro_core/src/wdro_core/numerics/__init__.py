"""Array types and parameter checks, shared by the solvers and by plugins."""

from wdro_core.numerics._checks import (
    Codes,
    Vector,
    as_count,
    as_number,
    as_positive,
    as_prior,
    as_vector,
    indicator,
    ratio_limits_of,
)

__all__ = [
    "Codes",
    "Vector",
    "as_count",
    "as_number",
    "as_positive",
    "as_prior",
    "as_vector",
    "indicator",
    "ratio_limits_of",
]
