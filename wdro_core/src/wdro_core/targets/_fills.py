"""Gives a row that lacks a value the target's shares, conditional on what the row does have."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from wdro_core.numerics import Codes, Vector
from wdro_core.targets._families import TargetFamily, Tie, part_count
from wdro_core.targets._target import Target

_TRACE = 1e-100
"""Stands in for a share of 0, so that a row that can only be in such levels is put in them."""

_AGREED = 1e-14
"""Fills that change by less than this in a sweep agree to rounding."""

_MAX_SWEEPS = 1000
"""Ties that form no loop agree within some tens of sweeps."""


@attrs.frozen(eq=False)
class _PossibleLevels:
    """The levels of one target that each pattern may be in, as pairs."""

    patterns: Codes
    levels: Codes

    def normalised(self, shares: Vector, fallback: Vector) -> Vector:
        sums = np.bincount(self.patterns, shares)[self.patterns]
        return np.divide(shares, sums, out=fallback.copy(), where=sums > 0)


@attrs.frozen(eq=False)
class _Bridge:
    """A tie, in the patterns that lack both of its targets.

    Attributes:
        pair: The positions of the targets.
        entries: For each, the options that it concerns.
        keys: For each, the pattern and block of those options, as one number.
        say: How much the first target counts against the second, from 0 to 1.
    """

    pair: tuple[int, int]
    entries: Sequence[Codes]
    keys: Sequence[Codes]
    say: float


class Filler:
    """Fills the patterns of one family."""

    def __init__(self, family: TargetFamily, targets: Sequence[Target]) -> None:
        self._count = len(family.patterns)
        fields = iter(np.array(family.patterns).T)
        self._lacks: dict[int, NDArray[np.bool_]] = {}
        parts = {}
        for member in family.members:
            self._lacks[member] = next(fields) > 0
            parts[member] = [next(fields) for _ in range(part_count(targets[member]))]
        blocks = list(zip(family.ties, fields, strict=True))
        self._options = {
            member: self._options_of(member, targets[member], parts[member], blocks)
            for member in family.members
            if self._lacks[member].any()
        }
        self._bridges = [self._bridge(tie) for tie in family.ties if self._lack_both(tie).any()]

    def fills(self, wanted: Mapping[int, Vector]) -> dict[int, Any]:
        """Return a sparse table of levels by patterns for each member that some rows lack."""
        shares = {}
        for member, options in self._options.items():
            own = wanted[member][options.levels] + _TRACE
            shares[member] = options.normalised(own, own)
        for _ in range(_MAX_SWEEPS):
            if max([self._agree(bridge, shares) for bridge in self._bridges], default=0) < _AGREED:
                break
        return {
            member: sparse.csr_array(
                (shares[member] * (shares[member] > _AGREED), (options.levels, options.patterns)),
                shape=(len(wanted[member]), self._count),
            )
            for member, options in self._options.items()
        }

    def _lack_both(self, tie: Tie) -> NDArray[np.bool_]:
        return self._lacks[tie.pair[0]] & self._lacks[tie.pair[1]]

    def _options_of(
        self, member: int, target: Target, parts: list[Codes], blocks: list[tuple[Tie, Codes]]
    ) -> _PossibleLevels:
        # A clue is a label for each level, and the label that each pattern is known to have.
        own = list(zip([p.codes for p in target.parts()] if parts else [], parts, strict=True))
        tied = []
        for tie, known in blocks:
            if member in tie.pair:
                labels = tie.blocks[tie.pair.index(member)]
                tied += [(labels, known), (labels.clip(max=0), self._lack_both(tie) - 1)]
        patterns, found = np.flatnonzero(self._lacks[member]), []
        for pattern in patterns:
            levels = np.arange(len(target.levels))
            for labels, known in own + tied:
                # A clue that leaves no level contradicts the firmer ones before it.
                if known[pattern] >= 0 and (fitting := labels[levels] == known[pattern]).any():
                    levels = levels[fitting]
            found.append(levels)
        return _PossibleLevels(patterns.repeat(list(map(len, found))), np.concatenate(found))

    def _bridge(self, tie: Tie) -> _Bridge:
        entries, keys, detailed = [], [], []
        for member, blocks in zip(tie.pair, tie.blocks, strict=True):
            options = self._options[member]
            own = np.flatnonzero(
                self._lack_both(tie)[options.patterns] & (blocks[options.levels] >= 0)
            )
            entries.append(own)
            keys.append(options.patterns[own] * tie.count + blocks[options.levels[own]])
            detailed.append(int(np.count_nonzero(blocks >= 0) > tie.count))
        dense = np.unique(np.concatenate(keys), return_inverse=True)[1]
        # A margin only follows the interaction that it is the sum of.
        say = (1 + detailed[0] - detailed[1]) / 2
        return _Bridge(tie.pair, entries, np.split(dense, [len(keys[0])]), say)

    def _agree(self, bridge: _Bridge, shares: dict[int, Vector]) -> float:
        """Scale both sides to the geometric mean of their blocks' shares. Return the change."""
        sides = list(zip(bridge.pair, bridge.entries, bridge.keys, strict=True))
        size = sum(map(len, bridge.keys))
        sums = [np.bincount(keys, shares[member][at], size) for member, at, keys in sides]
        agreed = sums[0] ** bridge.say * sums[1] ** (1 - bridge.say) * (np.minimum(*sums) > 0)
        change = 0.0
        for (member, at, keys), own in zip(sides, sums, strict=True):
            old, scaled = shares[member], shares[member].copy()
            scaled[at] = old[at] / np.where(own > 0, own, 1)[keys] * agreed[keys]
            shares[member] = self._options[member].normalised(scaled, old)
            change = max(change, float(np.abs(shares[member] - old).max()))
        return change
