"""How the sample was drawn: its strata, its sampling units and the variance that they imply."""

from numbers import Real
from typing import Literal, TypeAlias, get_args

import attrs
import numpy as np
from scipy import sparse

from wdro_core.errors import InputError
from wdro_core.numerics import Codes, Vector
from wdro_core.tables import Columns, Table

Lonely: TypeAlias = Literal["fail", "adjust", "average", "certainty"]


def summing(groups: Codes, count: int, weights: Vector | None = None) -> sparse.csr_array:
    """Return the matrix that sums rows, each times its weight, within their groups."""
    values = np.ones(len(groups)) if weights is None else weights
    starts = np.arange(len(groups) + 1)
    return sparse.csc_array((values, groups, starts), shape=(count, len(groups))).tocsr()


def random_stream(seed: int | None) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise InputError(f"seed must be a whole number of at least 0, not {seed!r}.") from None


@attrs.frozen(eq=False)
class Design:
    """A one-stage design, or the first stage of a longer one.

    The variance of a total is the sum over strata of scale · n/(n − 1) · Σ(z − z̄)², where z is a
    unit's share of the total. A stratum of one unit gives scale · z².
    """

    unit_of_row: Codes
    stratum_of_unit: Codes
    scale: Vector

    @property
    def units(self) -> int:
        return len(self.stratum_of_unit)

    @property
    def sizes(self) -> Codes:
        """The number of sampled units in each stratum."""
        return np.bincount(self.stratum_of_unit)

    @property
    def factors(self) -> Vector:
        """What multiplies each unit's squared deviation."""
        sizes = self.sizes
        return (self.scale * sizes / np.maximum(sizes - 1, 1))[self.stratum_of_unit]

    def totals(
        self, rows: Codes | slice, weights: Vector, columns: sparse.csr_array
    ) -> sparse.csc_array:
        """Sum these rows' weighted columns within each unit."""
        starts = np.arange(len(weights) + 1)
        to_units = sparse.csr_array(
            (weights, self.unit_of_row[rows], starts), (len(weights), self.units)
        )
        return (columns.T.tocsr() @ to_units).T

    def centring(self) -> sparse.csr_array:
        """Return the matrix S with variance = factors · z² − ‖S z‖²."""
        sizes = self.sizes
        root = np.sqrt(np.where(sizes > 1, self.scale / np.maximum(sizes - 1, 1), 0))
        return summing(self.stratum_of_unit, len(sizes), root[self.stratum_of_unit])

    def variance(self, unit_totals: Vector) -> Vector:
        """Return the variance of the total of each column of a units × columns array."""
        sizes = self.sizes
        shares = np.where(sizes > 1, 1 / sizes, 0)[self.stratum_of_unit]
        means = summing(self.stratum_of_unit, len(sizes), shares) @ unit_totals
        return np.asarray(self.factors @ (unit_totals - means[self.stratum_of_unit]) ** 2)

    def support(self, rows: Codes, groups: Codes, count: int) -> tuple[Codes, Codes]:
        """Count the sampling units, and the strata, that the rows of each group come from."""
        ones = np.ones(len(rows), dtype=bool)
        units = sparse.csr_array((ones, (groups, self.unit_of_row[rows])), (count, self.units))
        strata = units @ summing(self.stratum_of_unit, len(self.scale)).T
        return np.diff(units.indptr), np.diff(strata.indptr)


def read_design(
    table: Table,
    cluster: Columns | None,
    strata: Columns | None,
    fpc: str | float | None,
    lonely: Lonely,
    same_within: str | None,
) -> Design:
    """Read a design from a table's columns. Clusters are numbered within their strata."""
    if lonely not in get_args(Lonely):
        raise InputError(f"lonely must be one of {', '.join(get_args(Lonely))}, not {lonely!r}.")
    stratum_of_row, names = np.zeros(table.rows, dtype=np.intp), ["the sample"]
    if strata is not None:
        groups = table.groups(strata)
        stratum_of_row = groups.codes.astype(np.intp)
        names = [f"the stratum {label!r}" for label in groups.labels]

    cluster = same_within if cluster is None else cluster
    unit_of_row, stratum_of_unit = np.arange(table.rows), stratum_of_row
    if cluster is not None:
        clusters = table.groups(cluster)
        pairs = stratum_of_row * len(clusters.labels) + clusters.codes
        distinct, unit_of_row = np.unique(pairs, return_inverse=True)
        stratum_of_unit = distinct // len(clusters.labels)
    if same_within is not None:
        _check_nested(table, same_within, unit_of_row)

    sizes = np.bincount(stratum_of_unit)
    scale = 1 - _sampling_fractions(table, fpc, stratum_of_row, sizes, names)
    alone = (sizes == 1) & (scale > 0)
    if alone.all():
        whole = "The sample" if len(sizes) == 1 else "Every stratum"
        raise InputError(
            f"{whole} has one sampling unit, and a standard error needs two. "
            "Check that cluster and strata name the right columns."
        )
    if alone.any() and lonely == "fail":
        others = f" (and so do {alone.sum() - 1} more)" if alone.sum() > 1 else ""
        raise InputError(
            f"Only one sampling unit comes from {names[alone.argmax()]}{others}, so its variance "
            'is unknown. Merge it with a like stratum, or pass lonely="adjust" (cautious), '
            '"average" (like the other strata) or "certainty" (it was sure to be drawn).'
        )
    if lonely in ("average", "certainty"):
        scale[alone] = 0
    if lonely == "average":
        scale /= 1 - alone.mean()
    return Design(unit_of_row, stratum_of_unit, scale)


def _check_nested(table: Table, same_within: str, unit_of_row: Codes) -> None:
    groups = table.groups(same_within)
    unit_of_group = np.empty(len(groups.labels), dtype=np.intp)
    unit_of_group[groups.codes] = unit_of_row
    split = unit_of_group[groups.codes] != unit_of_row
    if split.any():
        raise InputError(
            f"The rows with {same_within} = {groups.labels[groups.codes[split.argmax()]]!r} share "
            "one weight but lie in different clusters or strata. Each same_within group must lie "
            "inside one sampling unit."
        )


def _sampling_fractions(
    table: Table, fpc: str | float | None, stratum_of_row: Codes, sizes: Codes, names: list[str]
) -> Vector:
    if fpc is None:
        return np.zeros(len(sizes))
    if isinstance(fpc, str):
        values = table.numbers(fpc)
    elif isinstance(fpc, Real) and not isinstance(fpc, bool):
        values = np.full(table.rows, float(fpc))
        if fpc > 1 and len(sizes) > 1:
            raise InputError(
                f"fpc={fpc!r} is one population size, but there are {len(sizes)} strata. "
                "Name a column that holds each stratum's own."
            )
    else:
        raise InputError(f"fpc must be a column's name or a number, not {fpc!r}.")
    if not (usable := values > 0).all():
        where = f" in row {usable.argmin()} of {fpc!r}" if isinstance(fpc, str) else ""
        raise InputError(
            "fpc must be the number of units in the population, or the fraction sampled, "
            f"but it is {values[usable.argmin()]:g}{where}."
        )
    given = np.empty(len(sizes))
    given[stratum_of_row] = values
    if not (alike := np.isclose(values, given[stratum_of_row], rtol=1e-9, atol=0)).all():
        row = alike.argmin()
        raise InputError(
            f"The fpc column {fpc!r} is both {values[row]:g} and {given[stratum_of_row[row]]:g} "
            f"in {names[stratum_of_row[row]]}. It must be constant within each stratum: "
            "check the strata argument."
        )
    if given.max() <= 1:
        return given
    if (short := given < sizes).any():
        stratum = short.argmax()
        raise InputError(
            f"fpc says that {names[stratum]} was drawn from {given[stratum]:g} units, but it has "
            f"{sizes[stratum]}. With a cluster column, fpc counts clusters; without, rows."
        )
    return sizes / given
