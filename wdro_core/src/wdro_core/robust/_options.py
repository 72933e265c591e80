"""The checked settings of a robust loss."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from wdro_core.errors import InputError
from wdro_core.hookspecs import Cost
from wdro_core.numerics import as_count, as_number, as_positive
from wdro_core.registry import Spec, accepts, make
from wdro_core.robust._checks import numbers, per_entry

_COUNTS = {"steps": (2, 1000), "starts": (1, 64), "draws": (2, 65_536)}
# Given to either the cost or the sampler, these reach the other too.
_LAYOUT = ("n_continuous_features", "n_discrete_features", "groups")
_COVARIANCES = ("sigma", "tril", "prec", "cov")


def layout_of(component: object) -> dict[str, Any]:
    """Return what a mapping or a component says about the columns."""
    if isinstance(component, Mapping):
        found = {name: component.get(name) for name in _LAYOUT}
    else:
        found = {name: getattr(component, name, None) for name in _LAYOUT}
    return {name: value for name, value in found.items() if value is not None}


def sets_covariance(sampler: Spec) -> bool:
    """Say whether a sampler's mapping has a covariance of its own."""
    return isinstance(sampler, Mapping) and any(sampler.get(k) is not None for k in _COVARIANCES)


@attrs.frozen(eq=False)
class Options:
    """The arguments of `robustify`, which documents them."""

    rho: float
    cost: Cost
    sampler: Spec
    epsilon: float | None
    sigma: Tensor | None
    fixed: Tensor | None
    scale: Tensor | None
    bounds: tuple[Tensor, Tensor] | None
    layer: str | None
    steps: int
    starts: int
    draws: int | None
    chunk_size: int | None

    def movable(self, row_shape: torch.Size) -> Tensor:
        """Return which entries of a flattened row are not held by `fixed`."""
        fixed = torch.tensor(False) if self.fixed is None else self.fixed
        if fixed.dtype != torch.bool:
            features = row_shape[-1] if row_shape else 1
            if ((fixed < -features) | (fixed >= features)).any():
                raise InputError(
                    f"fixed names the features {fixed.tolist()}, but the last axis has {features}."
                )
            if len(fixed) == features > 2 and set(fixed.tolist()) <= {0, 1}:
                raise InputError("Give fixed as positions, or as a mask of True and False.")
            fixed = torch.zeros(features, dtype=torch.bool).index_fill(0, fixed % features, True)
        return ~per_entry("fixed", fixed, row_shape)


def checked_options(given: Mapping[str, Any]) -> Options:
    """Check `robustify`'s arguments as far as can be done before any rows are seen."""
    sampler, sigma = given["sampler"], given["sigma"]
    rho, epsilon = (_unwrapped(given[name]) for name in ("rho", "epsilon"))
    takes_sigma = sampler is None or accepts("samplers", sampler, "sigma")
    if sampler is not None and not isinstance(sampler, str | Mapping | type):
        make("samplers", sampler)
    if sigma is not None and (not takes_sigma or sets_covariance(sampler)):
        raise InputError("This sampler sets its own spread, so it cannot take sigma as well.")
    draws, chunk_size = given["draws"], given["chunk_size"]
    for name, (least, most) in _COUNTS.items():
        if not (name == "draws" and draws is None) and as_count(name, given[name], least) > most:
            raise InputError(f"{name} is limited to {most:,}, not {given[name]:,}.")
    return Options(
        rho=as_number("rho", rho),
        cost=make("costs", given["cost"], offered=layout_of(sampler)),
        sampler=sampler,
        epsilon=None if epsilon is None else as_positive("epsilon", epsilon),
        sigma=_positive("sigma", sigma),
        fixed=_fixed(given["fixed"]),
        scale=_positive("scale", given["scale"]),
        bounds=_bounds(given["bounds"]),
        layer=given["layer"],
        steps=given["steps"],
        starts=given["starts"],
        draws=draws,
        chunk_size=None if chunk_size is None else as_count("chunk_size", chunk_size, 1),
    )


def _unwrapped(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _positive(name: str, value: Any) -> Tensor | None:
    if value is None:
        return None
    values = numbers(name, value)
    if not (values.isfinite() & (values > 0)).all():
        raise InputError(f"{name} must be finite and above 0. To hold a feature still, use fixed.")
    return values


def _fixed(value: Any) -> Tensor | None:
    if value is None:
        return None
    try:
        fixed = torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        fixed = None
    if fixed is None or (fixed.is_floating_point() and fixed.numel()):
        raise InputError(
            "Give fixed as positions on the last axis, or as a mask of True and False."
        )
    return fixed.clone() if fixed.dtype == torch.bool else fixed.long().flatten()


def _bounds(value: Any) -> tuple[Tensor, Tensor] | None:
    if value is None:
        return None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InputError("bounds must be a pair (lower, upper). Either may be None.")
    lower, upper = (
        numbers("bounds", side * torch.inf if limit is None else limit)
        for limit, side in zip(value, (-1, 1), strict=True)
    )
    return lower, upper
