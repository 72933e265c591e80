"""Rows in this process's memory."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from wdro_core.numerics import Codes, Vector
from wdro_core.targets import Target
from wdro_core.weighting._diagnostics import Spread, spread_of
from wdro_core.weighting._fit import CalibrationFit
from wdro_core.weighting._sample import BlockPlan, EncodedSample, RowSummary
from wdro_core.weighting._solver._blocks import Blocks, LocalBlocks, UnitBlock


@attrs.define(eq=False)
class LocalRows:
    """Makes a sample's blocks once, for both the solve and the weights.

    Attributes:
        sample: The rows.
        keep_row_weights: Whether rows of different base weights must stay apart.
        unmerged: The blocks last made, before equal rows were counted together.
    """

    sample: EncodedSample
    keep_row_weights: bool
    unmerged: Sequence[UnitBlock] = ()
    _merged: tuple[BlockPlan, Blocks] | None = None

    @property
    def targets(self) -> Sequence[Target]:
        return self.sample.targets

    @property
    def has_base(self) -> bool:
        return self.sample.base is not None

    @property
    def groups(self) -> Codes | None:
        return self.sample.groups

    def summary(self) -> RowSummary:
        return self.sample.summary()

    def total(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.sample.encoded, *arguments)

    def prior(self) -> Vector:
        base = np.ones(self.sample.length) if self.sample.base is None else self.sample.base
        if self.groups is not None:
            base = (np.bincount(self.groups, base) / np.bincount(self.groups))[self.groups]
        return base / float(base.sum())

    def base_blocks(self, plan: BlockPlan) -> Blocks:
        if self._merged is None or self._merged[0] is not plan:
            self.unmerged = coded = list(self.sample.blocks(plan))
            self._merged = plan, LocalBlocks([b.merged(self.keep_row_weights) for b in coded])
        return self._merged[1]

    def blocks(self, plan: BlockPlan, *, for_admm: bool) -> Blocks:
        if self.groups is None and not for_admm:
            return self.base_blocks(plan)
        self.unmerged = [self.sample.matrix_block(plan)]
        return LocalBlocks(self.unmerged)

    def weights(self, fit: CalibrationFit) -> tuple[Vector, Spread]:
        weights = np.empty(sum(block.length for block in self.unmerged))
        spread, done = Spread(), 0
        for block in self.unmerged:
            spread += spread_of(block, fit.optimum.query, fit.plan.size, weights[done:])
            done += block.length
        return weights if self.groups is None else weights[self.groups], spread
