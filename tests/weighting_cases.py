"""Targets, third-party losses and helpers that the tests of weighting and selection share."""

import attrs
import numpy as np
import pytest

from wdro_core import InfeasibleError, weigh

STYPE = {"column": "stype", "totals": {"E": 4421, "H": 755, "M": 1018}}
API99 = {"column": "api99", "total": 3914069}


def on_shares(shares, **more):
    return [{"column": name, "shares": wanted, **more} for name, wanted in shares.items()]


def failure(*arguments, call=weigh, **options):
    with pytest.raises(InfeasibleError) as caught:
        call(*arguments, **options)
    return caught.value


@attrs.frozen
class Exact:
    """It and those below have only the one required hook."""

    fdes: np.ndarray

    def prox(self, f, lam):
        return self.fdes


class Ball(Exact):
    """Within 0.05 of fdes, which is no box."""

    def prox(self, f, lam):
        return self.fdes + (f - self.fdes) / max(1, np.linalg.norm(f - self.fdes) / 0.05)


def absolute(scale):
    class Absolute(Exact):
        def prox(self, f, lam):
            return f - np.clip(f - self.fdes, -lam * scale, lam * scale)

    return Absolute


def box(width):
    class Within(Exact):
        def prox(self, f, lam):
            return np.clip(f, self.fdes - width, self.fdes + width)

    return Within
