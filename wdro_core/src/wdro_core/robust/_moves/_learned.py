"""Writes the hooks `noise` and `jumps` for a sampler that lacks them, from its own draws.

At the default ε only the points that a sampler can reach count, not their chances. If its draws
fall into parts that vary independently, those points are all the combinations of the parts' values,
and the search for built-in samplers applies. One test, of independence, decides that.
"""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from wdro_core.errors import ConvergenceError, PluginError
from wdro_core.hookspecs import Jump, Noise, Sampler
from wdro_core.registry import has_hooks
from wdro_core.robust._checks import cpu_float64
from wdro_core.robust._moves._rows import MovableRows
from wdro_core.robust._streams import Stream

_DRAWS, _FEWEST_DRAWS = 4096, 256
_ENTRIES = 2**23  # in all the draws that are looked at
_SURE = 12  # an event expected this often is missed 6 times in a million
_MOST_DRAWS = 2**14  # of each row, to see its rarest change
_MOST_DISCRETE = 1024  # entries, every pair of which is compared
_SIGNIFICANT, _NO_CORRELATION = 5, 1e-9  # in standard errors; and for draws that never vary
_THIN_TAIL = 0.15  # the last 2% of draws stretch 0.04 as far as the rest if uniform, 0.7 if normal
_FULL_RANK = 1e-3  # the least singular value of noise in all directions, over the greatest
_END, _FILLED_END = 0.05, 0.01  # even draws put 5% in each end of their range, and a tail none


def drawn_moves(sampler: Sampler, rows: MovableRows, n_samples: int) -> Tensor:
    """Return the sampler's own draws around these rows, as moves."""
    sampler.reset_mean(rows.shaped_centre(), rows.y)
    zeta, labels = sampler.sample(n_samples)
    moves = []
    for drawn, centre in ((zeta, rows.shaped_centre()), (labels, rows.y)):
        if drawn is None or centre is None:
            continue
        if drawn.shape != (n_samples, *centre.shape):
            raise PluginError(
                f"{type(sampler).__name__}.sample({n_samples}) returned the shape "
                f"{tuple(drawn.shape)} around a centre of shape {tuple(centre.shape)}. It must put "
                "the draws on a new first axis, and follow reset_mean."
            )
        moves.append(
            (drawn.to(rows.flat) - centre.to(rows.flat)).reshape(n_samples, rows.count, -1)
        )
    stacked = torch.cat(moves, -1)[..., : rows.width]
    return torch.nn.functional.pad(stacked, (0, rows.width - stacked.shape[-1]))


def survey(sampler: Sampler, rows: MovableRows) -> Tensor:
    """Return many moves of a few rows, on the CPU."""
    count = max(_FEWEST_DRAWS, min(_DRAWS, _ENTRIES // rows.width))
    some = rows.part(slice(max(1, min(16, _ENTRIES // (count * rows.width)))))
    return drawn_moves(sampler, some, count).cpu()


def continuous_entries(moves: Tensor) -> Tensor:
    """Return the entries whose draws seldom repeat. A clamp makes half of them the same."""
    values = (moves[:_FEWEST_DRAWS].sort(0).values.diff(dim=0) != 0).sum(0)
    return (values > _FEWEST_DRAWS // 3).any(0)


@attrs.frozen
class _DiscretePart:
    """Discrete entries that change together, and the most values that they take around a row."""

    on_labels: bool
    start: int
    stop: int
    options: int


@attrs.define(eq=False)
class LearnedSampler:
    """A sampler, with what its draws showed.

    Attributes:
        limits: The least and the greatest move of each input, if its noise is bounded.
        n_samples: The draws that show all of a row's discrete options.
    """

    sampler: Sampler
    noises: tuple[Noise | None, Noise | None]
    limits: tuple[Tensor, Tensor] | None
    parts: list[_DiscretePart]
    n_samples: int
    _centres: tuple[Tensor, Tensor | None] = attrs.field(init=False)

    def sample(self, n_samples: int) -> tuple[Tensor, Tensor | None]:
        """Return the sampler's draws."""
        return self.sampler.sample(n_samples)

    def reset_mean(self, xi: Tensor, xi_labels: Tensor | None) -> None:
        """Centre later draws on these rows."""
        self._centres = (xi, xi_labels)
        self.sampler.reset_mean(xi, xi_labels)

    def reseed(self, seed: int) -> None:
        """Restart the sampler's stream, if it can be."""
        if has_hooks(self.sampler, "reseed"):
            self.sampler.reseed(seed)  # type: ignore[attr-defined]

    def noise(self) -> tuple[Noise | None, Noise | None]:
        """Return normal noise on the entries that the sampler moves continuously."""
        return self.noises

    def jumps(self) -> Sequence[Jump]:
        """Return the values that each discrete part takes in fresh draws."""
        draws, jumps = self.sample(self.n_samples) if self.parts else (), []
        for part in self.parts:
            centre, drawn = self._centres[part.on_labels], draws[part.on_labels]
            assert centre is not None
            assert drawn is not None
            values = torch.cat([centre[None], drawn.to(centre)])
            values = values.reshape(len(values), len(centre), -1)[..., part.start : part.stop]
            firsts = _firsts(values.float() - values[0].float())
            which = firsts.byte().argsort(dim=0, descending=True, stable=True)[: part.options]
            chances = [1 / part.options] * part.options
            options = values.take_along_dim(which[..., None], 0)
            jumps.append(Jump(part.start, options, chances, part.on_labels))
        return jumps


def _keys(moves: Tensor) -> Tensor:
    """Return a number for each move that tells different moves apart."""
    return (moves * (1 + Stream(0, moves).uniform(moves.shape[-1]))).sum(-1)


def _firsts(moves: Tensor) -> Tensor:
    """Mark the first draw of each distinct move of a row."""
    keys, order = _keys(moves).sort(dim=0, stable=True)
    new = torch.cat([torch.ones_like(keys[:1], dtype=torch.bool), keys[1:] != keys[:-1]])
    return new.scatter(0, order, new)


def _spans(changed: Tensor, entries: list[int]) -> list[slice]:
    """Join entries whose changes exclude or require each other, as those of a one-hot code do."""
    if not entries:
        return []
    linked = torch.zeros(len(entries), len(entries), dtype=torch.bool, device="cpu")
    for row in changed[..., entries].unbind(1):
        sides = torch.cat([row, ~row], 1).float()
        counts = sides.sum(0)
        never = (sides.T @ sides == 0) & (counts[:, None] * counts > _SURE * len(row))
        linked |= never.view(2, len(entries), 2, -1).any(2).any(0)
    spans: list[slice] = []
    for entry, others in zip(entries, linked, strict=True):
        last = max([entry, *(entries[other] for other in others.nonzero()[:, 0])])
        if spans and entry < spans[-1].stop:
            spans[-1] = slice(spans[-1].start, max(spans[-1].stop, last + 1))
        else:
            spans.append(slice(entry, last + 1))
    return spans


def _independent(values: Tensor) -> bool:
    """Variances add for independent parts. In a ball, one part's size limits the others'."""
    values = cpu_float64(values)
    standard = ((values - values.mean(0)) / values.std(0)).nan_to_num(0, 0, 0)
    for parts in (standard, standard.abs()):
        parts = parts - parts.mean(0)
        products = (parts.sum(-1).square() - parts.square().sum(-1)).flatten()
        error = products.std() / math.sqrt(len(products))
        if products.mean().abs() > _SIGNIFICANT * error + _NO_CORRELATION:
            return False
    return True


def _unbounded(noise: Tensor) -> Tensor:
    """Say for each row whether the draws thin out at both ends of most entries."""
    ordered, tail = noise.sort(0).values, len(noise) // 50
    middle = ordered[len(noise) // 2]
    ends = torch.stack([ordered[0], ordered[-1]])
    inner = torch.stack([ordered[tail], ordered[-1 - tail]])
    thin = ((ends - inner) / (inner - middle)).nan_to_num(0, 0, 0).median(-1).values > _THIN_TAIL
    piled = (ordered[0] == ordered[2]) | (ordered[-1] == ordered[-3])  # as at a clamp
    return thin.all(0) & ((ends[0] < 0) & (ends[1] > 0) & ~piled).all(-1)


def _spans_all_directions(noise: Tensor) -> bool:
    draws = cpu_float64(noise[:, 0, : _FEWEST_DRAWS // 4])
    sizes = torch.linalg.svdvals(draws / draws.std(0))
    return bool(sizes[-1] > _FULL_RANK * sizes[0])


def _box(noise: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the least and the greatest move of each entry, if every row's draws fill that box."""
    least, most = noise.amin((0, 1)), noise.amax((0, 1))
    places = (noise - least) / (most - least)
    ends = torch.stack([places < _END, places > 1 - _END]).float().mean(1).amin(0).mean(-1)
    return (least.clamp_max(0), most.clamp_min(0)) if (ends > _FILLED_END).all() else None


def learn(
    sampler: Sampler, rows: MovableRows, moves: Tensor, sigma: float
) -> LearnedSampler | None:
    """Describe a sampler from surveyed moves. Return None if only its own draws can be trusted."""
    changed, inputs = moves != moves.median(0).values, rows.input_width
    continuous = continuous_entries(moves)
    discrete = ((moves != 0).any(1).any(0) & ~continuous).nonzero()[:, 0].tolist()
    if len(discrete) > _MOST_DISCRETE:
        return None
    spans = _spans(changed, discrete)
    if any(continuous[span].any() or span.start < inputs < span.stop for span in spans):
        return None
    noise, limits = moves[..., continuous], None
    varying = [changed[..., span].any(-1, keepdim=True) for span in spans]
    if continuous.any() and _unbounded(noise).all() and _spans_all_directions(noise):
        varying.append(noise.abs().mean(-1, keepdim=True))  # it may be correlated within itself
    elif continuous.any():
        if continuous[inputs:].any() or (box := _box(noise)) is None:
            return None
        lower, upper = (
            moves.new_full((inputs,), unlimited).masked_scatter(continuous[:inputs], end)
            for end, unlimited in zip(box, (-math.inf, math.inf), strict=True)
        )
        limits = (lower.to(rows.flat), upper.to(rows.flat))
        varying.append(noise)
    if varying and not _independent(torch.cat([part.to(moves) for part in varying], -1)):
        return None
    scales = (sigma * continuous.double()).tensor_split([inputs])
    label_noise = None if rows.y is None else Noise(scales[1].view(rows.y.shape[1:]))
    noises = (Noise(scales[0].view(rows.shape)), label_noise)
    return LearnedSampler(sampler, noises, limits, *_parts(sampler, moves, spans, inputs))


def _parts(
    sampler: Sampler, moves: Tensor, spans: list[slice], inputs: int
) -> tuple[list[_DiscretePart], int]:
    """Return the discrete parts, and the number of draws that shows the rarest of their values."""
    parts, rarest = [], 1.0
    for span in spans:
        keys = _keys(moves[..., span])
        counts = [row[row != 0].unique(return_counts=True)[1] for row in keys.T]
        rarest = min(rarest, sum(int(row.min()) for row in counts if len(row)) / keys.numel())
        offset = inputs * (span.start >= inputs)
        options = 1 + max(map(len, counts))
        parts.append(_DiscretePart(offset > 0, span.start - offset, span.stop - offset, options))
    if (n_samples := math.ceil(_SURE / rarest)) > _MOST_DRAWS:
        raise ConvergenceError(
            f"{type(sampler).__name__} makes some changes about once in {1 / rarest:,.0f} draws, "
            "too rarely for its draws to show them all. Raise their chance, which does not change "
            "the worst case, or give it the hooks noise and jumps."
        )
    return parts, n_samples
