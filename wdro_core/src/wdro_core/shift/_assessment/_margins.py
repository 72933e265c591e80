"""Each feature's distribution in the sample and in the population, and weights that join them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from scipy import special

from wdro_core.numerics import Codes, Vector, effective_size
from wdro_core.shift._assessment._features import BinnedColumn
from wdro_core.shift._assessment._scored import spread_of
from wdro_core.weighting import weigh

_BANDS = (5, 12)  # the range of the number of bands that a number is compared in
_ROWS_A_BAND = 1000  # within that range
_SHIFTED = 0.05  # the p-value below which a margin is weighed on
_MAX_WEIGHED = 12  # the most shifted; the forecast of the loss still sees every feature
_SOFTNESS = 100.0  # a level with this many rows is taken about half way to its target
# Far from the sample, raking would hand a few rows most of the weight. The cap on a weight's growth
# rises as the root of the rows, so that its bias vanishes (Ionides 2008).
_LEAST_CAP, _CAP_ROWS = 10.0, 20.0


@attrs.frozen(eq=False)
class Margin:
    """A feature's distribution in the two tables.

    Attributes:
        sample: The feature, in the labelled rows.
        own: The sample's share of each bin.
        wanted: The population's.
        bands: The band of each bin.
        shift: How far a typical band's share has moved beyond chance, in standard deviations of
            the band's indicator.
        p_value: Of Pearson's test that none has moved.
    """

    sample: BinnedColumn
    own: Vector
    wanted: Vector
    bands: Codes
    shift: float
    p_value: float

    def targets(self) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
        """Yield columns with their targets: the bands' shares, and a number's mean."""
        held, wanted = np.unique(self.bands[self.own > 0]), np.bincount(self.bands, self.wanted)
        if len(held) < 2 or not wanted[held].any():
            return
        shares = dict(zip(held.tolist(), wanted[held] / wanted[held].sum(), strict=True))
        yield self.bands[self.sample.codes], {"shares": shares}
        # Bands alone miss a shift within the outer ones, where losses are often largest.
        cuts, bins = self.sample.cuts, np.flatnonzero(self.own[:-1])
        if cuts is not None and len(bins) > len(held):
            values = cuts.take(np.arange(self.sample.size).clip(bins[0], bins[-1]), mode="clip")
            values = values - np.average(values[:-1], weights=self.own[:-1])
            values[-1] = 0
            values /= spread_of(values, (self.own + self.wanted) / 2) or 1
            yield values[self.sample.codes], {"mean": float(self.wanted @ values)}


def compare(feature: BinnedColumn, weights: Vector, shares: Vector) -> Margin | None:
    """Compare the rows with the weights and the rest, with the shares. None if it is constant."""
    sample, population = feature.take(slice(len(weights))), feature.take(slice(len(weights), None))
    sizes = np.array([effective_size(weights), effective_size(shares)])
    own, wanted = sample.totals(weights) / weights.sum(), population.totals(shares)
    bands = _bands(feature, own, wanted, sizes[0])
    both = np.array([np.bincount(bands, own), np.bincount(bands, wanted)])
    both = both[:, both.any(axis=0)]
    if not (freedom := both.shape[1] - 1):
        return None
    squares, chance = (both[1] - both[0]) ** 2, (1 / sizes).sum()
    pearson = (squares / np.average(both, axis=0, weights=sizes)).sum() / chance
    # Unlike the test, the shift must not depend on which table is the larger.
    shift = math.sqrt(max((squares / both.mean(axis=0)).sum() / freedom - chance, 0))
    return Margin(sample, own, wanted, bands, shift, float(special.chdtrc(freedom, pearson)))


def calibrated(weights: Vector, margins: Sequence[Margin]) -> Vector:
    """Rake on the margins that differ by more than chance, softly so that it cannot fail."""
    shifted = sorted((m for m in margins if m.p_value < _SHIFTED), key=lambda m: -m.shift)
    rows = effective_size(weights)
    loss = {"name": "least-squares", "diag_weight": math.sqrt(rows / _SOFTNESS)}
    bounds = (None, max(_LEAST_CAP, math.sqrt(rows / _CAP_ROWS)))
    found = [pair for margin in shifted[:_MAX_WEIGHED] for pair in margin.targets()]
    table = {f"margin {i}": column for i, (column, _) in enumerate(found)}
    targets = [{"column": f"margin {i}", "loss": loss} | aim for i, (_, aim) in enumerate(found)]
    return weigh(table, targets, weights, ratio_bounds=bounds).weights if targets else weights


def _bands(feature: BinnedColumn, own: Vector, wanted: Vector, rows: float) -> Codes:
    """Return the band of each bin. A number's bands hold about equal shares of both tables."""
    count = int(np.clip(rows // _ROWS_A_BAND, *_BANDS))
    present = (own + wanted)[:-1] * (own[:-1] > 0)
    if feature.cuts is None or not present.any():
        return np.arange(feature.size, dtype=np.uint8)
    held = np.flatnonzero(present)
    bands = (count * (present.cumsum() - present / 2)[held] / present.sum()).astype(np.intp)
    if len(held) <= count:
        bands = np.arange(len(held))
    # A bin that the sample lacks goes with the next that it has.
    nearest = np.searchsorted(held, np.arange(len(present))).clip(max=len(held) - 1)
    return np.append(bands[nearest], count + 1).astype(np.uint8)
