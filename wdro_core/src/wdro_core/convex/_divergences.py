"""A regularizer as an adversary that reweighs rows or groups."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np

from wdro_core.convex._bins import BINS, binned, chunks
from wdro_core.convex._boxes import Box
from wdro_core.convex._distances import is_convex
from wdro_core.convex._path import TOLERANCE, Path, Tilt
from wdro_core.convex._regularizers import Regularization
from wdro_core.convex._simplex import ProxTilts, RatioTilts
from wdro_core.errors import InputError
from wdro_core.numerics import Codes, Vector, as_number
from wdro_core.registry import has_hooks, make, require_hooks

_BINNED_FROM = 12 * BINS  # rows; with fewer, binning saves too little
_BINNING_ERROR = 2e-8  # in the weights' sum, and in the mean of standardised values
_STEEPEST = 1e10  # a tilt that tells apart any standardised values that differ by more than noise
_LEAST_SHARE = 1e-4  # of its prior: a share that has fallen this far can still come back soon


def divergence_name(spec: object) -> str:
    """Return what to call a name, a mapping, a class or an object."""
    name = spec.get("name") if isinstance(spec, Mapping) else spec
    return name if isinstance(name, str) else getattr(name, "__name__", type(name).__name__)


def divergence_of(model: Any) -> str | None:
    """Describe a model's divergence with its settings, such as "cvar (share 0.2)"."""
    if (spec := getattr(model, "divergence", None)) is None:
        return None
    given = {**(spec if isinstance(spec, Mapping) else {}), "radius": model.divergence_radius}
    parts = [f"{key} {each}" for key, each in given.items() if key != "name" and each is not None]
    return divergence_name(spec) + (f" ({', '.join(parts)})" if parts else "")


@attrs.frozen(eq=False)
class Divergence:
    """A regularizer's spec, and the bound on its value. One with an `interval` has no bound."""

    spec: object
    radius: float | None
    needs_groups: bool = False

    @classmethod
    def checked(cls, spec: object, radius: object, argument: str = "divergence_radius") -> Self:
        """Check all that can be checked without rows. `argument` is the radius's name."""
        name = divergence_name(spec)
        component = make("regularizers", spec, offered={"prior": np.full(2, 0.5)})
        if not is_convex(component):
            raise InputError(f"{name} is not convex, so it cannot be a divergence.")
        grouped = has_hooks(component, "needs_groups") and bool(component.needs_groups())
        if has_hooks(component, "interval"):
            if radius is not None:
                raise InputError(f"The divergence {name} has no radius. Leave {argument} out.")
            return cls(spec, None, grouped)
        if not has_hooks(component, "ratio"):
            require_hooks(component, ("value",), "a divergence that has no `ratio`")
        if radius is None:
            raise InputError(f"The divergence {name} needs a {argument}, such as 0.1.")
        return cls(spec, as_number(argument, radius, -math.inf), grouped)

    @classmethod
    def optional(cls, spec: object, radius: object) -> Self | None:
        """The same for a caller that works without one too."""
        if spec is None and radius is not None:
            raise InputError('divergence_radius needs a divergence, such as "kl".')
        return None if spec is None else cls.checked(spec, radius)

    def check_groups(self, given: bool) -> None:
        if self.needs_groups and not given:
            raise InputError(
                f"The divergence {divergence_name(self.spec)} needs groups, one for each row. "
                'Where none are known, {"name": "cvar", "share": 0.2} guards the worst fifth.'
            )

    def around(self, prior: Vector, groups: Codes | None = None) -> "DivergenceBall":
        """Return the weights allowed around positive ones that sum to 1."""
        self.check_groups(groups is not None)
        if groups is None:
            return DivergenceBall(self, prior)
        totals = np.asarray(np.bincount(groups, prior), dtype=np.float64)
        codes = ((totals > 0).cumsum() - 1)[groups]
        totals = totals[totals > 0]
        return DivergenceBall(self, totals, codes, prior / totals[codes])


@attrs.frozen(eq=False)
class SmoothedWorst:
    """A smooth upper bound on the worst mean, with its gradient and Hessian in the values.

    Attributes:
        shares: The gradient. They lie within the ball.
        slopes: The Hessian's diagonal, before it is made to keep the shares' sum.
        at_radius: Whether the Hessian must keep the divergence too.
        steepness: The tilt, from which the search for similar values can start.
    """

    bound: float
    shares: Vector
    slopes: Vector
    at_radius: bool
    steepness: float = 0.0


@attrs.frozen(eq=False, slots=False)
class DivergenceBall:
    """The shares that a divergence allows to its units: the groups, or else the rows.

    Attributes:
        prior: Each unit's share before any shift.
        codes: Each row's group, if there are groups.
        within: Each row's share of its group.
        held: Shares that the units keep. Only the rest of the weight then moves within a box.
    """

    divergence: Divergence
    prior: Vector
    codes: Codes | None = None
    within: Vector | None = None
    held: Vector | None = None

    def means(self, losses: Vector) -> Vector:
        """Return each unit's mean loss."""
        if self.codes is None or self.within is None:
            return losses
        return self.of_units(np.asarray(np.bincount(self.codes, self.within * losses), np.float64))

    def of_units(self, of_groups: Vector) -> Vector:
        """Turn the groups' means of anything, a row for each group, into the units'."""
        return of_groups

    @property
    def is_smooth(self) -> bool:
        """Whether `smoothed` has the slopes that it states, for a divergence with a radius."""
        return isinstance(self._tilts, RatioTilts) or self._tilts.is_curved

    def row_weights(self, shares: Vector) -> Vector:
        """Spread the units' shares over their rows."""
        if self.codes is None or self.within is None:
            return shares
        return shares[self.codes] * self.within

    def risk(self, losses: Vector) -> float:
        """Return the worst mean of the rows' losses."""
        values = self.means(losses)
        return float(self.worst(values) @ values)

    def worst(self, values: Vector) -> Vector:
        """Return the shares under which the units' values have the greatest mean."""
        if self.box is not None:
            return self.box.worst(values)
        if len(values) > _BINNED_FROM and (shares := self._from_bins(values)) is not None:
            return shares
        scores, tilts, radius = self._standardised(values)[0], self._tilts, self.divergence.radius
        assert radius is not None
        has_room = scores.any() and radius > tilts.untilted.radius + TOLERANCE
        if has_room and isinstance(tilts, ProxTilts) and not tilts.separable:
            return tilts.within(scores, radius)
        return self._tilt(scores, math.inf).weights

    def smoothed(self, values: Vector, smoothing: float, guess: float = 0.0) -> SmoothedWorst:
        """Round off the worst mean's corners, over about `smoothing` in the values."""
        if self.box is not None:
            return SmoothedWorst(*self.box.smoothed(values, smoothing), at_radius=False)
        assert self.divergence.radius is not None
        scores, _, spread = self._standardised(values)
        steepest = self._tilts.curvature * spread / smoothing
        tilt = self._tilt(scores, steepest, guess)
        bound, slopes = float(tilt.weights @ values), np.zeros(len(values))
        if 0 < tilt.steepness < math.inf:
            bound += spread * (self.divergence.radius - tilt.radius) / tilt.steepness
            slopes = self._tilts.slopes(scores, tilt) * (tilt.steepness / spread)
        at_radius = tilt.steepness < steepest
        return SmoothedWorst(bound, tilt.weights, slopes, at_radius, at_radius and tilt.steepness)

    def balanced(self) -> Vector:
        """Return equal shares, or go as far toward them as the ball allows."""
        if self.box is not None:
            return self.box.nearest(np.zeros(len(self.prior)))
        rarity = self._standardised(-np.log(self.prior))
        return self._tilt(rarity[0], self._tilts.curvature * rarity[2]).weights

    def ascended(self, shares: Vector, values: Vector, rate: float) -> Vector:
        """Move shares a step toward the worst, for a learner that answers each step.

        A box's worst shares jump from corner to corner, so there the step is one of mirror
        ascent. Elsewhere it is Frank and Wolfe's.
        """
        if self.box is None:
            return shares + min(rate, 1.0) * (self.worst(values) - shares)
        scale = float(shares @ np.abs(values)) or 1.0
        steps = (rate * (values - shares @ values) / scale).clip(-1, 1)
        return self.box.nearest(np.log(np.maximum(shares, _LEAST_SHARE * self.prior)) + steps)

    @cached_property
    def _component(self) -> Any:
        return make("regularizers", self.divergence.spec, offered={"prior": self.prior})

    @cached_property
    def box(self) -> Box | None:
        """The limits on the shares, if they are all that the divergence asks."""
        if self.divergence.radius is not None:
            return None
        lower, upper = (self._sized(end) for end in self._component.interval())
        lower = lower if lower.min() >= 0 else lower.clip(0)
        room = np.minimum(upper, 1.0)
        room -= lower
        spare = 1 - float(lower.sum())
        if not -TOLERANCE <= spare <= room.sum() + TOLERANCE:
            name = divergence_name(self.divergence.spec)
            raise InputError(f"No weights that {name} allows sum to 1.")
        if self.held is None:
            return Box(lower, room, spare)
        free = max(1 - float(self.held.sum()), 0.0)
        return Box(self.held + free * lower, room if not free else free * room, free * spare)

    def _sized(self, own: Any) -> Vector:
        if np.ndim(own) and np.shape(own) != self.prior.shape:
            raise InputError(
                f"The divergence's own prior must hold a number for each of the {len(self.prior)} "
                f"{'rows' if self.codes is None else 'groups'} that have a weight. Give the "
                "divergence by name, and it takes the weights."
            )
        return np.broadcast_to(np.asarray(own, dtype=np.float64), self.prior.shape)

    @cached_property
    def _regularization(self) -> Regularization:
        return Regularization.of(self.divergence.spec, "auto", lambda: self.prior)

    @cached_property
    def _tilts(self) -> RatioTilts | ProxTilts:
        made = self._regularization
        if made.distance is None:
            return ProxTilts(made.component, self.prior)
        own = self._component.reference()
        reference = self._sized(1 / len(self.prior) if own is None else own)
        limits = max(made.limits[0], 0.0), made.limits[1]
        return RatioTilts(self._component, made.distance, reference / reference.sum(), limits)

    def _standardised(self, values: Vector) -> tuple[Vector, float, float]:
        centre = float(self.prior @ values)
        scores = values - centre
        if not np.ptp(values):
            return np.zeros(len(values)), centre, 1.0
        largest = float(np.abs(scores).max())  # so that no square overflows
        spread = largest * math.sqrt(self.prior @ np.square(scores / largest))
        return scores / spread, centre, spread

    def _tilt(self, scores: Vector, steepest: float, guess: float = 0.0) -> Tilt:
        """Follow the path until it reaches the radius, or the steepest tilt allowed."""
        tilts, radius = self._tilts, self.divergence.radius
        assert radius is not None
        if radius < (least := tilts.untilted.radius) - TOLERANCE:
            raise InputError(
                f"The radius is {radius:g}, but no weights have a divergence "
                f"({divergence_name(self.divergence.spec)}) below {least:.9g}."
            )
        by_ratio = isinstance(tilts, RatioTilts)
        if not scores.any() or (by_ratio and radius <= least + TOLERANCE**2):
            flat = not scores.any() and radius > least and steepest < math.inf
            return attrs.evolve(tilts.untilted, steepness=steepest if flat else 0.0)
        tilt = Path(tilts, scores).to_radius(max(radius, least), guess)
        steepest = min(steepest, _STEEPEST) if by_ratio else steepest
        has_room = radius - tilt.radius > 2 * TOLERANCE * tilt.steepness
        if tilt.steepness > steepest or (has_room and steepest < math.inf):
            steep = tilts.at(scores, steepest, None)
            return steep if steep.radius <= radius else tilt
        return tilt

    def _from_bins(self, values: Vector) -> Vector | None:
        """Find the tilt on binned values, and keep it if the rows themselves bear it out."""
        made = self._regularization
        if made.distance is None or not isinstance(made.reference, str) or made.ignores_prior:
            return None
        if values.min() == values.max():
            return self.prior
        nodes, masses = binned(values, self.prior)
        few = DivergenceBall(self.divergence, masses)
        scores, centre, spread = few._standardised(nodes)
        tilt, shares = few._tilt(scores, math.inf), np.empty(len(values))
        assert isinstance(few._tilts, RatioTilts)
        total = mean = 0.0
        with np.errstate(over="ignore", invalid="ignore"):
            for part in chunks(len(values)):
                own = (values[part] - centre) / spread
                ratios = made.distance.ratio(tilt.steepness * own - tilt.duals[0])[0]
                np.multiply(ratios.clip(*few._tilts.limits), self.prior[part], out=shares[part])
                total, mean = total + shares[part].sum(), mean + float(shares[part] @ own)
        if not abs(total - 1) + abs(mean - tilt.mean) <= _BINNING_ERROR:
            return None
        shares /= total
        return shares
