"""Local search under a growing penalty on quotas: swaps in batches, then row by row."""

from collections.abc import Sequence

import numpy as np

from wdro_core.numerics import Codes, Vector
from wdro_core.weighting._selection._terms import NumberTerm, Term

_LEAVING, _ENTERING = 512, 6_000  # rows weighed against each other in one round
_MAX_ROUNDS, _PATIENCE = 300, 3  # in all, and in a row without a gain
_FEWEST_SWAPS = 2  # a batch that finds fewer is slower than swapping one by one
_AT_FLOOR = 1e-9  # of the cost: this near its lower bound, nothing is left to gain
_GAIN_OF_EXCESS, _GAIN_OF_COST = 1e-3, 1e-5  # a round must gain both of these parts to count
_STAGE_FACTOR = 100.0  # by which stiff targets and quotas grow from one stage to the next
_FIRST_STAGE, _LAST_STAGE = 1e-20, 1e4  # of the steepest loss; a quota still unmet goes to HiGHS
_UNBREAKABLE = 1e150  # a penalty that outweighs any loss, and does not yet overflow
_TIE_BREAK = 1e-9  # ties are common, and must not always fall to the same rows


class SwapSearch:
    """A selection of k rows, and the moves that improve it."""

    def __init__(
        self, terms: Sequence[Term], rows: int, k: int, random: np.random.Generator
    ) -> None:
        self.terms, self.rows, self._random = terms, rows, random
        order: Codes = random.permutation(rows)
        self.chosen, self._others = order[:k], order[k:]
        self._count()

    def _count(self) -> None:
        for term in self.terms:
            term.reset(term.sums_of(self.chosen))

    def restart_from(self, chosen: Codes) -> None:
        left = np.ones(self.rows, dtype=bool)
        left[chosen] = False
        self.chosen, self._others = chosen.copy(), np.flatnonzero(left)
        self._count()

    @property
    def feasible(self) -> bool:
        return not any(term.violation(term.sums) for term in self.terms)

    @property
    def objective(self) -> float:
        return sum(term.loss(term.sums) for term in self.terms)

    @property
    def floor(self) -> float:
        """The least objective that the targets allow, each taken alone."""
        return sum(term.floor() for term in self.terms)

    def _cost(self) -> float:
        return sum(term.cost(term.sums) for term in self.terms)

    def improve(self) -> None:
        """Improve the selection, bringing in stiff targets and quotas by stages.

        At full strength from the start, a mean in large units, or a quota, would be met first and
        then forbid nearly every swap that the other targets need.
        """
        stiffness = [term.stiffness() for term in self.terms]
        floors = [term.floor() for term in self.terms]
        gentlest = min((each for each in stiffness if each > 0), default=1.0)
        steepest = max(*stiffness, gentlest * len(self.chosen))
        cap = 10 * max(gentlest, _FIRST_STAGE * steepest)
        while True:
            for term, own in zip(self.terms, stiffness, strict=True):
                term.weight, term.quota_penalty = (cap / own if own > 10 * cap else 1.0), cap
            self._descend(sum(t.weight * own for t, own in zip(self.terms, floors, strict=True)))
            full = all(term.weight == 1 for term in self.terms)
            if full and (self.feasible or cap > _LAST_STAGE * steepest):
                return
            cap *= _STAGE_FACTOR

    def consider(self, rows: Codes) -> None:
        """Polish these rows, and keep them if they meet the quotas and are better."""
        kept, objective = self.chosen, self.objective
        self.restart_from(rows)
        self.polish()
        if not self.feasible or self.objective > objective:
            self.restart_from(kept)

    def polish(self) -> None:
        """Improve a selection that meets the quotas, never breaking one."""
        for term in self.terms:
            term.weight, term.quota_penalty = 1.0, _UNBREAKABLE
        self._descend(self.floor)

    def _descend(self, floor: float) -> None:
        self._count()
        if not len(self._others):
            return
        self._swap_in_batches()
        idle, cost = 0, self._cost()
        for _ in range(_MAX_ROUNDS):
            if idle == _PATIENCE or cost - floor <= _AT_FLOOR * abs(cost):
                break
            self._swap_one_by_one()
            self._count()
            before, cost = cost, self._cost()
            enough = max(_GAIN_OF_EXCESS * (cost - floor), _GAIN_OF_COST * abs(cost))
            idle = idle + 1 if before - cost <= enough else 0

    def _swap_in_batches(self) -> None:
        """Swap among rows paired at random, then among the shortlisted, while many swaps help."""
        sides = (self.chosen, self._others)
        most = pairs = min(map(len, sides))
        for _ in range(_MAX_ROUNDS if most > _LEAVING else 0):
            paired = (self._random.choice(len(side), pairs, replace=False) for side in sides)
            if (swapped := self._swap_batch(*paired)) < _FEWEST_SWAPS:
                break
            pairs = min(most, max(32 * swapped, _ENTERING))
        for _ in range(_MAX_ROUNDS if most > _ENTERING else 0):
            size = max(most // 4, _ENTERING)
            places = self._shortlist(self.chosen, -1, size)
            spares = self._shortlist(self._others, 1, size)
            if self._swap_batch(places[: len(spares)], spares[: len(places)]) < _LEAVING // 4:
                break

    def _swap_batch(self, places: Codes, spares: Codes) -> int:
        """Swap as many of these pairs as helps most, and return how many."""
        terms, leaving, entering = self.terms, self.chosen[places], self._others[spares]
        gains = np.zeros(len(places))
        for term in terms:
            gains -= term.changes(term.profile(leaving), term.profile(entering))
        good = np.flatnonzero(gains > 0)
        # Drawn in proportion to their gains; the very best would all push the same way.
        good = good[np.argsort(self._random.exponential(size=len(good)) / gains[good])]
        least, taken = self._cost(), good[:0]
        while len(good) > 1:
            cost = sum(term.cost(term.swapped(leaving[good], entering[good])) for term in terms)
            if cost < least:
                least, taken = cost, good
            elif len(taken):
                break
            good = good[: len(good) // 2]
        self.chosen[places[taken]], self._others[spares[taken]] = entering[taken], leaving[taken]
        for term in terms:
            term.reset(term.swapped(leaving[taken], entering[taken]))
        return len(taken)

    def _swap_one_by_one(self) -> None:
        """Offer each of some chosen rows its best replacement among some of the others."""
        places = self._shortlist(self.chosen, -1, _LEAVING)
        spares = self._shortlist(self._others, 1, _ENTERING)
        profiles = [term.profile(self._others[spares]) for term in self.terms]

        def changes_for(place: int) -> Vector:
            changes = np.zeros(len(spares))
            for term, profile in zip(self.terms, profiles, strict=True):
                changes += term.changes(term.profile(self.chosen[place]), profile)
            return changes

        if any(isinstance(term, NumberTerm) for term in self.terms):
            # One swap can set a mean right, so it should be the one that harms the rest least.
            least = np.array([changes_for(place).min() for place in places])
            places = places[np.argsort(least)][: np.count_nonzero(least <= 0)]
        for place in places:
            leaving, changes = int(self.chosen[place]), changes_for(place)
            best = changes.argmin()
            entering = int(self._others[spares[best]])
            # Level moves are taken too: they walk a plateau to where a gain may open up.
            if changes[best] > 0 or sum(t.exact_change(leaving, entering) for t in self.terms) > 0:
                continue
            self.chosen[place], self._others[spares[best]] = entering, leaving
            for term, profile in zip(self.terms, profiles, strict=True):
                term.swap(leaving, entering)
                profile[..., best] = term.profile(leaving)

    def _shortlist(self, rows: Codes, sign: int, size: int) -> Codes:
        """Return places in `rows`: some best for the shares, some best overall, some at random."""
        if len(rows) <= size:
            return self._random.permutation(len(rows))
        picks = [self._random.choice(len(rows), size // 3, replace=False)]
        pulls: Vector = np.zeros(len(rows))
        for numeric in (False, True):
            for term in self.terms:
                if isinstance(term, NumberTerm) == numeric:
                    pulls += term.pull(term.profile(rows), sign)
            jitter = _TIE_BREAK * np.abs(pulls) * self._random.random(len(rows))
            picks.append(np.argpartition(pulls + jitter, size // 3)[: size // 3])
        return self._random.permutation(np.unique(np.concatenate(picks)))
