"""The plots of a model's assessment."""

from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from wdro_core.errors import InputError
from wdro_core.report._plots import _LABEL_LENGTH, AMBER, BLUE, _canvas, _rows_canvas, _styled
from wdro_core.report._wording import number, sentence_case, shortened

_SHARE_TICKS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@_styled
def plot_expected(assessment: Any) -> Figure:
    """Plot the metric in the sample and in the population, with the shift interval."""
    expected = _with_population(assessment).expected
    both = (assessment.observed, expected)
    figure, axes = _rows_canvas(["Sample", "Population"], "")
    axes.hlines(1, *expected.shift_interval, color=AMBER, linewidth=1.5, label="With shift")
    lower, upper = np.transpose([each.interval for each in both])
    axes.hlines([0, 1], lower, upper, color=BLUE, linewidth=6, alpha=0.3, label="Sampling error")
    axes.plot([each.value for each in both], [0, 1], "o", color=BLUE)
    _show_metric(axes.xaxis, assessment.metric)
    return figure


@_styled
def plot_feature_shifts(assessment: Any, most: int = 8) -> Figure:
    """Plot how far the `most` shifted features have moved between the sample and the population."""
    shifts = list(_with_population(assessment).feature_shifts.items())[:most]
    names = shortened([str(name) for name, _ in shifts], _LABEL_LENGTH)
    figure, axes = _rows_canvas(names, "Shift, in standard deviations")
    sizes = [size for _, size in shifts]
    axes.barh(range(len(sizes)), sizes, 0.6, color=BLUE)
    axes.set_xlim(0, 1.05 * max([*sizes, 0.1]))  # so that a slight shift looks slight
    return figure


@_styled
def plot_worst_share(assessment: Any) -> Figure:
    """Plot the metric on the worst share of the rows against that share, with its intervals."""
    shares, estimates = zip(*assessment.curve.items(), strict=True)
    figure, axes = _canvas("Worst share of the rows")
    lower, upper = np.transpose([each.interval for each in estimates])
    axes.fill_between(shares, lower, upper, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(shares, [each.value for each in estimates], ".-", color=BLUE, label="Worst share")
    overall = assessment.observed.value
    axes.axhline(overall, color=AMBER, linestyle="--", linewidth=1, label="All rows")
    axes.set_xscale("log")
    axes.xaxis.set_minor_locator(NullLocator())
    ticks = [tick for tick in _SHARE_TICKS if tick >= shares[0]]
    axes.set_xticks(ticks, [f"{tick:.0%}" for tick in ticks])
    _show_metric(axes.yaxis, assessment.metric)
    axes.grid(axis="y")
    return figure


@_styled
def plot_slices(assessment: Any) -> Figure:
    """Plot the metric on each weak slice, numbered in order, beside that on all rows."""
    slices = assessment.slices
    names = [f"Slice {place + 1}" for place in range(len(slices))]
    figure, axes = _rows_canvas(names, "")
    places = np.arange(len(slices))
    lower, upper = np.reshape([each.estimate.interval for each in slices], (-1, 2)).T
    axes.hlines(places, lower, upper, color=BLUE, linewidth=4, alpha=0.3)
    axes.plot([each.estimate.value for each in slices], places, "o", color=BLUE, label="Slice")
    overall = assessment.observed.value
    axes.axvline(overall, color=AMBER, linestyle="--", linewidth=1, label="All rows")
    _show_metric(axes.xaxis, assessment.metric)
    return figure


def _with_population(assessment: Any) -> Any:
    if assessment.expected is None:
        raise InputError("This plot needs an assessment that was given a population.")
    return assessment


def _show_metric(axis: Axis, metric: Any) -> None:
    axis.set_label_text(sentence_case(metric.name))
    if metric.is_rate:
        axis.set_major_formatter(FuncFormatter(lambda rate, _: f"{number(round(100 * rate, 9))}%"))
