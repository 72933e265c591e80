"""Plots of how far an estimate can move under other weights."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from wdro_core.errors import InputError
from wdro_core.report._plots import (
    _LABEL_LENGTH,
    AMBER,
    BLUE,
    MUTED,
    _canvas,
    _rows_canvas,
    _styled,
)
from wdro_core.report._wording import number, shortened
from wdro_core.weighting import DivergenceBounds, Sensitivity

_MOST_TARGETS = 12  # the greatest come first, and are the ones to compare with


@_styled
def plot_bounds(
    bounds: DivergenceBounds | Sequence[DivergenceBounds], threshold: float | None = None
) -> Figure:
    """Plot the range of an estimate against the radius.

    Args:
        bounds: What `bounds` gave for one estimate and divergence, at one radius or several.
        threshold: A value to mark, such as a lead of 0.
    """
    given = [bounds] if isinstance(bounds, DivergenceBounds) else list(bounds)
    if len({(each.title, each.divergence) for each in given}) != 1:
        raise InputError("plot_bounds takes the bounds of one estimate, under one divergence.")
    radii, lower, upper = np.transpose(sorted((b.radius, b.lower, b.upper) for b in given))
    figure, axes = _canvas(f"Radius ({given[0].divergence})")
    axes.fill_between(radii, lower, upper, color=BLUE, alpha=0.12, linewidth=0)
    axes.vlines(radii, lower, upper, color=BLUE, linewidth=4, alpha=0.4, label="Bounds")
    axes.axhline(given[0].value, color=BLUE, linewidth=1, label="Estimate")
    if threshold is not None:
        axes.axhline(threshold, color=AMBER, linestyle="--", linewidth=1, label="Threshold")
    axes.set_ylabel(shortened([given[0].title], 2 * _LABEL_LENGTH)[0])
    axes.grid(axis="y")
    return figure


@_styled
def plot_sensitivity(sensitivity: Sensitivity) -> Figure:
    """Plot the radius that reaches a threshold, above those that the targets' corrections took."""
    targets = list(sensitivity.target_radii.items())[:_MOST_TARGETS]
    names = [f"To reach {number(sensitivity.threshold)}", *(f"Weighing on {n}" for n, _ in targets)]
    radii = [sensitivity.radius, *(radius for _, radius in targets)]
    figure, axes = _rows_canvas(
        shortened(names, _LABEL_LENGTH), f"Radius ({sensitivity.divergence})"
    )
    lengths = [radius if math.isfinite(radius) else 0 for radius in radii]
    bars = axes.barh(range(len(radii)), lengths, 0.6, color=[AMBER, *[BLUE] * len(targets)])
    texts = [f"{radius:.2g}" if math.isfinite(radius) else "out of reach" for radius in radii]
    axes.bar_label(bars, texts, padding=3, color=MUTED)
    axes.margins(x=0.15)
    return figure
