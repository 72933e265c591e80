"""Follows a divergence's worst weights across minibatches.

A small batch's own worst weights are far from the whole data's. So they are solved now and then on
what recent batches showed, and between times each row's ratio to its base weight is looked up: by
its group, or else by its loss. The bookkeeping is in NumPy, where small arrays cost least.
"""

from typing import Any

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from wdro_core.convex import Divergence
from wdro_core.errors import InputError
from wdro_core.numerics import Codes, Vector

MAX_GROUPS = 1_000_000
_WINDOW = 4096  # the recent rows that stand for the data: a worst hundredth is still 40 of them
_WINDOW_SHARE = 0.25  # of all rows so far: early in training, older losses are already stale
_LONGEST_INTERVAL = 24  # steps between solutions, which spreads their cost thin
_INTERVAL_GROWTH = 0.1  # of the steps so far
_GROUP_MEMORY = 512  # rows over which a group's mean loss is forgotten
_GROUP_RATE = 0.25  # the shares' step once that many rows are new; more would make them swing


def checked_groups(groups: Any, count: int) -> Codes | None:
    """Return a whole number for each row."""
    if groups is None:
        return None
    codes = groups.cpu().numpy() if isinstance(groups, Tensor) else np.asarray(groups)
    if codes.shape != (count,) or (count and codes.dtype.kind not in "iub"):
        raise InputError(
            f"groups must be {count} whole numbers, one for each row, but has the shape "
            f"{codes.shape} and the type {codes.dtype}. Number the groups from 0."
        )
    if count and not 0 <= codes.min() <= codes.max() < MAX_GROUPS:
        raise InputError(f"groups must be numbered from 0, and below {MAX_GROUPS:,}.")
    return codes.astype(np.intp)


def as_array(values: Tensor) -> Vector:
    values = values.float() if values.dtype == torch.bfloat16 else values  # NumPy has no such type
    return values.numpy(force=True).astype(np.float64)


def own_ratios(
    divergence: Divergence, losses: Vector, weights: Vector, groups: Codes | None
) -> tuple[Vector, float]:
    """Return the worst weights of just these rows, as ratios to their own, and the worst mean."""
    ratios, used = np.ones(len(losses)), (weights > 0) & np.isfinite(losses)
    if not used.any():
        return ratios, 0.0
    prior = weights[used] / weights[used].sum()
    ball = divergence.around(prior, None if groups is None else groups[used])
    means = ball.means(losses[used])
    shares = ball.worst(means)
    ratios[used] = ball.row_weights(shares) / prior
    return ratios, float(shares @ means)


@attrs.define(eq=False)
class Reweighter:
    """The adversary's state in training.

    Attributes:
        level: The mean loss under the tabulated ratios.
        table: A column for each recent row, oldest first: its loss, weight and ratio. With groups,
            one for each group: its recent loss, weight, ratio, and the weight behind that loss.
        fresh: The losses, weights and groups of the rows since the last solution.
    """

    divergence: Divergence
    steps: int = 0
    next_solution: int = 0
    rows: int = 0
    grouped: bool = False
    level: float = 0.0
    table: Vector = attrs.Factory(lambda: np.zeros((4, 0)))
    fresh: list[Vector] = attrs.Factory(list)
    _lookup: tuple[Vector, Vector] | None = None

    def step(self, losses: Vector, weights: Vector, groups: Codes | None) -> tuple[Vector, float]:
        """Note a training batch. Return its ratios, and the level that they are measured from."""
        if self.rows and self.grouped != (groups is not None):
            raise InputError("Give groups in every training step, or in none.")
        self.fresh.append(
            np.array([losses, weights, -np.ones(len(losses)) if groups is None else groups])
        )
        if not self.rows or (groups is None and len(losses) >= _WINDOW):
            return own_ratios(self.divergence, losses, weights, groups)
        if groups is not None:  # one that is new keeps its weight until the next solution
            return np.append(self.table[2], 1.0).take(groups, mode="clip"), self.level
        if self._lookup is None:
            order = self.table[0].argsort()
            self._lookup = self.table[0, order], self.table[2, order]
        return np.interp(losses, *self._lookup), self.level

    def end_step(self, process_group: Any = None) -> None:
        """Solve again if it is time. The processes of a group pool their rows, and so agree."""
        self.steps += 1
        if self.steps < self.next_solution:
            return
        self.next_solution = self.steps + min(_LONGEST_INTERVAL, int(_INTERVAL_GROWTH * self.steps))
        parts: list[Any] = [self._fresh_rows()]
        self.fresh = []
        if process_group is not None:
            own, parts = parts[0], [None] * dist.get_world_size(process_group)
            dist.all_gather_object(parts, own, process_group)
        fresh = np.hstack(parts)
        losses, weights, groups = fresh[:, (fresh[1] > 0) & np.isfinite(fresh[0])]
        if len(losses):
            self.rows, self.grouped = self.rows + len(losses), bool(groups[0] >= 0)
            if self.grouped:
                self._solve_groups(losses, weights, groups.astype(np.intp))
            else:
                self._solve_rows(losses, weights)

    def _fresh_rows(self) -> Vector:
        return np.hstack([np.zeros((3, 0)), *self.fresh])

    def _solve_rows(self, losses: Vector, weights: Vector) -> None:
        size = max(len(losses), min(_WINDOW, int(_WINDOW_SHARE * self.rows)))
        fresh = np.array([losses, weights, weights, weights])
        self.table, self._lookup = np.hstack([self.table, fresh])[:, -size:].copy(), None
        self.table[2], self.level = own_ratios(self.divergence, self.table[0], self.table[1], None)

    def _solve_groups(self, losses: Vector, weights: Vector, groups: Codes) -> None:
        count = max(self.table.shape[1], int(groups.max()) + 1)
        self.table = np.pad(self.table, [(0, 0), (0, count - self.table.shape[1])])
        means, totals, ratios, recent = self.table
        new = np.bincount(groups, weights, count)
        arrived = bool(((totals == 0) & (new > 0)).any())
        # A group's old losses fade only as new ones come, so an absent group keeps its mean.
        here = new > 0
        recent[here] = recent[here] * np.exp(-len(losses) / _GROUP_MEMORY) + new[here]
        means[here] += (
            np.bincount(groups, weights * (losses - means[groups]), count)[here] / recent[here]
        )
        shares = totals * ratios
        totals += new
        known = totals > 0
        prior = totals[known] / totals.sum()
        ball = self.divergence.around(prior, np.arange(len(prior)))
        start = ball.balanced() if arrived else shares[known] / shares.sum()
        rate = _GROUP_RATE * min(1.0, len(losses) / _GROUP_MEMORY)
        shares = ball.ascended(start, means[known], rate)
        ratios[known], ratios[~known] = shares / prior, 1.0
        self.level = float(shares @ means[known])

    def packed(self) -> Tensor:
        """Return the state as numbers."""
        header = [self.steps, self.next_solution, self.rows, self.grouped, self.level]
        parts: list[Any] = [
            header,
            [self.table.shape[1]],
            self.table.ravel(),
            self._fresh_rows().ravel(),
        ]
        return torch.from_numpy(np.concatenate(parts))

    def restored(self, packed: Tensor) -> "Reweighter":
        """Undo `packed`. No numbers give the state before the first step."""
        if not len(packed):
            return Reweighter(self.divergence)
        header, numbers = np.split(as_array(packed), [6])
        steps, next_solution, rows, grouped, level, width = header.tolist()
        table, fresh = np.split(numbers, [4 * int(width)])
        counts = int(steps), int(next_solution), int(rows)
        return Reweighter(
            self.divergence,
            *counts,
            bool(grouped),
            level,
            table.reshape(4, -1),
            [fresh.reshape(3, -1)],
        )
