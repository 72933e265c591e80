"""What samplers made of noise and jumps share: the draws and label changes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wdro_core.errors import InputError
from wdro_core.hookspecs import Jump, Noise, Sampler
from wdro_core.numerics import as_count, as_number
from wdro_core.numerics.limits import check_limit
from wdro_core.registry import has_hooks
from wdro_core.robust._checks import (
    as_tensor,
    floating,
)
from wdro_core.robust._samplers._base import BaseSampler
from wdro_core.robust._samplers._covariance import normal_noise

MAX_CLASSES = 10_000


class NoiseSampler(BaseSampler):
    """Adds noise to the rows, then makes the changes that `jumps` lists.

    It has every optional hook. A subclass writes a constructor, and `jumps` if it has any.

    Args:
        xi: The rows.
        xi_labels: Their labels, or None.
        noise: The noise on the inputs.
        label_noise: The noise on the labels. None keeps them.
        seed: Fixes the stream.
    """

    def __init__(
        self,
        xi: Tensor,
        xi_labels: Tensor | None,
        noise: Noise,
        label_noise: Noise | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed)
        self._noises = (noise, label_noise)
        self.reset_mean(xi, xi_labels)

    def reset_mean(self, xi: Tensor, xi_labels: Tensor | None) -> None:
        """Centre later draws on these rows."""
        self.xi = floating(xi)
        self.xi_labels = None if xi_labels is None else as_tensor(xi_labels)
        if self.xi_labels is not None and self.xi_labels.shape[:1] != self.xi.shape[:1]:
            raise InputError(
                f"The inputs have the shape {tuple(self.xi.shape)} and the labels "
                f"{tuple(self.xi_labels.shape)}. Their first axis, the rows, must agree."
            )

    def noise(self) -> tuple[Noise | None, Noise | None]:
        """Return the noise on the inputs and on the labels."""
        return self._noises

    def jumps(self) -> Sequence[Jump]:
        """Return the discrete parts of the rows: none, unless a subclass has some."""
        return ()

    def standard_draws(self, like: Tensor) -> Tensor:
        """Draw independent variables of mean 0 and variance 1."""
        return torch.randn_like(like)

    def sample(self, n_samples: int) -> tuple[Tensor, Tensor | None]:
        """Draw `n_samples` points around each row."""
        as_count("n_samples", n_samples, 1)
        zeta = self._noisy(self.xi, self._noises[0], n_samples)
        labels = self.xi_labels
        if labels is not None:
            labels = self._noisy(labels, self._noises[1], n_samples)
        rows = torch.arange(len(self.xi), device=zeta.device)
        for jump in self.jumps():
            chances = torch.tensor(jump.probabilities, device=zeta.device).expand(len(rows), -1)
            options = chances.multinomial(n_samples, replacement=True).T
            moved = labels if jump.on_labels and labels is not None else zeta
            moved.view(n_samples, len(rows), -1)[..., jump.entries] = jump.values[options, rows]
        return zeta, labels

    def _noisy(self, centre: Tensor, noise: Noise | None, n_samples: int) -> Tensor:
        copies = torch.stack([centre] * n_samples).contiguous()
        if noise is None:
            return copies
        copies = floating(copies)
        draws, scale = self.standard_draws(copies), noise.scale.to(copies)
        return copies + (draws @ scale.T if noise.correlated else draws * scale)


def own_sampler(
    cost: object,
    xi: Tensor,
    xi_labels: Tensor | None,
    sigma: Any,
    seed: int | None = None,
    n_classes: int | None = None,
) -> Sampler:
    """Make a cost's default sampler. For a cost that offers none: normal inputs, labels kept."""
    if has_hooks(cost, "default_sampler"):
        sampler: Sampler = cost.default_sampler(xi, xi_labels, sigma, seed, n_classes)  # type: ignore[attr-defined]
        return sampler
    return NoiseSampler(xi, xi_labels, normal_noise(xi, sigma), seed=seed)


def checked_probability(name: str, value: Any) -> float:
    """Return the chance of a change, which lies between 0 and 1."""
    probability = as_number(name, value)
    if probability > 1:
        raise InputError(f"{name} is a probability, so it cannot be {value!r}.")
    return probability


def change_jump(start: int, values: Tensor, p: float, on_labels: bool = False) -> Jump:
    """Make a jump that leaves option 0 with probability `p`, for any of the others alike."""
    others = len(values) - 1
    return Jump(start, values, [1 - p] + [p / others] * others, on_labels)


class LabelChanges:
    """Changes each label with probability `p`: its sign, or to another class.

    Args:
        labels: Labels that show the coding. Whole numbers from 0 are classes, unless all are 1.
            Any others change sign.
        p: The chance of a change.
        n_classes: Declares the labels to be classes 0, 1, … It is needed when `labels` may lack
            the highest one.
    """

    def __init__(self, labels: Tensor, p: float, n_classes: int | None = None) -> None:
        self.p = checked_probability("p", p)
        values = floating(labels)
        indices = bool(((values >= 0) & (values == values.round())).all())
        unsigned = as_tensor(labels).dtype in (torch.bool, torch.uint8)
        if n_classes is None and indices and (unsigned or (values != 1).any()):
            n_classes = max(2, int(values.max()) + 1)
        if n_classes is not None:
            classes = as_count("n_classes", n_classes, 2)
            check_limit("Labels would change among", classes, "classes", MAX_CLASSES)
            if not indices or values.max() >= n_classes:
                raise InputError(
                    f"With {n_classes} classes, labels are whole numbers from 0 to "
                    f"{n_classes - 1}, but these run from {values.min():g} to {values.max():g}."
                )
        self.n_classes = n_classes

    def jumps(self, labels: Tensor | None) -> list[Jump]:
        """Return one jump for each entry of a row's labels."""
        if labels is None:
            return []
        flat = labels.reshape(len(labels), -1)
        if self.n_classes is None:
            options = torch.stack([flat, -flat])
        else:
            shifts = torch.arange(1, self.n_classes, device=flat.device).view(-1, 1, 1)
            options = torch.cat([flat[None], ((flat + shifts) % self.n_classes).to(flat.dtype)])
        return [
            change_jump(entry, values, self.p, on_labels=True)
            for entry, values in enumerate(torch.split(options, 1, dim=-1))
        ]
