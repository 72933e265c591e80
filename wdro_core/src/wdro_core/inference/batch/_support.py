"""The sampling units and degrees of freedom behind many bases within a group."""

from collections.abc import Sequence

import numpy as np

from wdro_core.inference._columns import Domains
from wdro_core.inference._design import Stages
from wdro_core.inference._leverage import Leverage, pooling_of
from wdro_core.inference._linearisation import Linearisation
from wdro_core.inference._sums import one_per_row
from wdro_core.inference.batch._covariances import UnitSums
from wdro_core.inference.batch._measures import MeasuredGroup
from wdro_core.numerics import Vector


class GroupSupport:
    """Does for all the bases at once what `Design.support` and `pooling_of` do for one."""

    def __init__(self, method: Linearisation, leverage: Leverage | None) -> None:
        design, weights = method.design, method.weights
        self._table, self._weights, self._design = method.table, weights, design
        self._leverage = leverage
        if isinstance(design, Stages):
            self._members = UnitSums.of(design.psu_stage, np.ones(len(weights)))
        if leverage:
            self._shares = UnitSums.of(design, np.abs(weights) / np.abs(weights).max())

    def of(self, groups: Sequence[MeasuredGroup]) -> Vector:
        """Return the units, the freedom and the pooling factor, each measures × groups."""
        found = np.stack([self._of_bases(group) for group in groups], axis=-1)
        return found[:, groups[0].measures.bases[1]]

    def _of_bases(self, group: MeasuredGroup) -> Vector:
        bases = group.measures.bases[0].take(group.rows, axis=0).astype(float)
        units, freedom = self._plain(group, bases)
        if (leverage := self._leverage) is None:
            return np.array([units, freedom, np.ones(len(units))])
        used, summing = self._shares.within(group.rows)
        pooling, satterthwaite = pooling_of(leverage.domain_sums(summing @ bases, used))
        return np.array([units, satterthwaite.clip(1, freedom), pooling])

    def _plain(self, group: MeasuredGroup, bases: Vector) -> Vector:
        if not isinstance(self._design, Stages):
            return np.hstack([self._one(group, base) for base in bases.T])
        stage = self._design.psu_stage
        used, summing = self._members.within(group.rows)
        present = summing @ bases
        strata = one_per_row(stage.stratum_of_unit[used], len(stage.scale)).T @ present
        units = np.ones(len(used)) @ present.clip(max=1, out=present)
        return np.array([units, np.maximum(units - (strata > 0).sum(axis=0), 1)])

    def _one(self, group: MeasuredGroup, base: Vector) -> Vector:
        if not base.any():
            return np.array([[0], [1]])
        weights = np.zeros(len(self._weights))
        weights[group.rows] = self._weights[group.rows] * base
        return np.array(self._design.support(Domains.read(self._table, weights, None, None)))
