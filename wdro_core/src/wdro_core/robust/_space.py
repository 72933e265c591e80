"""Works out, once for each shape of row, which moves the sampler and the cost allow."""

import math
import warnings
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from wdro_core.errors import InputError, PluginError
from wdro_core.hookspecs import Jump, Noise, Sampler
from wdro_core.registry import has_hooks, make
from wdro_core.robust._block import Block
from wdro_core.robust._checks import checked_number, per_entry
from wdro_core.robust._noise import own_sampler
from wdro_core.robust._objective import Objective
from wdro_core.robust._options import Options, layout_of, sets_covariance
from wdro_core.robust._probe import (
    classify_entries,
    drawn_moves,
    make_block,
    measure_price,
    noisy_entries,
)
from wdro_core.robust._rows import Frame, Rows, joined

MOST_OPTIONS = 10_000
_SMOOTHING = 2e-3  # about the share of the excess risk that each nat of the default ε takes
_CHUNK_ENTRIES = 2**21


@attrs.frozen(eq=False)
class Choices:
    """The sampler's jumps that the cost allows.

    Attributes:
        indices: Their positions in what `jumps` returns.
        sizes: The number of options of each.
        on_labels: Which of them change a label.
        log_chances: Shape `(jumps, most options)`, padded with −∞.
        log_stay: The log-chance that none of the forbidden jumps happens.
        singles: The jump and the option of each change of one jump, shape `(2, changes)`.
        size_tensor: `sizes` on the device.
        is_label: `on_labels` on the device.
    """

    indices: list[int]
    sizes: list[int]
    on_labels: list[bool]
    log_chances: Tensor
    log_stay: float
    singles: Tensor
    size_tensor: Tensor
    is_label: Tensor


@attrs.frozen(eq=False)
class Space:
    """All the moves that a row can make.

    Attributes:
        blocks: The continuous moves, which follow the gradient.
        choices: The discrete moves that the sampler lists, or None.
        drawn: 1 at entries whose moves are known only from `sample`, or None if there are none.
        fixed_epsilon: The user's ε, or None.
        smoothing: The default ε as a share of the budget's worth.
    """

    frame: Frame
    sampler: Sampler
    blocks: list[Block]
    choices: Choices | None
    drawn: Tensor | None
    fixed_epsilon: float | None
    smoothing: float

    @property
    def discrete(self) -> bool:
        """Whether some moves are picked from a list."""
        return self.choices is not None or self.drawn is not None

    @property
    def linear(self) -> bool:
        """Whether some continuous moves have a price of power 1."""
        return any(block.linear for block in self.blocks)

    @property
    def lumpy(self) -> bool:
        """Whether the cost spent can jump as λ changes."""
        return self.discrete or self.linear

    def epsilon(self, worth: Tensor) -> Tensor:
        """Return ε. By default it follows λ, and through it the loss's scale."""
        if self.fixed_epsilon is None:
            return worth * self.smoothing
        return torch.full_like(worth, self.fixed_epsilon)

    def split(self, z: Tensor) -> list[tuple[Block, Tensor]]:
        """Pair each block with its coordinates."""
        if len(self.blocks) == 1:
            return [(self.blocks[0], z)]
        return [(block, z[..., block.entries]) for block in self.blocks]

    def moves(self, z: Tensor, rows: Rows, base: Tensor | None) -> Tensor:
        """Turn coordinates into moves, on top of discrete ones."""
        moves = joined([block.move(part) for block, part in self.split(z)], -1)
        if moves.shape[-1] < rows.width:
            start = self.blocks[0].entries.start
            moves = nn.functional.pad(moves, (start, rows.width - self.blocks[-1].entries.stop))
        return moves if base is None else moves + base


def build_space(
    options: Options, objective: Objective, x: Tensor, y: Tensor | None, features: Tensor, seed: int
) -> Space:
    """Make the sampler for these rows, and find out how it and the cost fit together."""
    rows = Rows(objective, _frame(options, y, features), x, y, features)
    label_shape = torch.Size() if y is None else y.shape[1:]
    movable = torch.cat([options.movable(rows.shape), torch.ones(rows.frame.label_width) > 0])
    sigma = options.rho / math.sqrt(max(1, int(movable[: rows.input_width].sum())))
    sampler = _make_sampler(options, rows, sigma, seed)
    parts = [(slice(0, rows.input_width), rows.shape)]
    if y is not None:
        parts.append((slice(rows.input_width, rows.width), label_shape))

    choices = drawn = None
    if has_hooks(sampler, "noise", "jumps"):
        noises = sampler.noise()  # type: ignore[attr-defined]
        noisy = [
            noisy_entries(noise, shape) for noise, (_, shape) in zip(noises, parts, strict=False)
        ]
        continuous = guided = torch.cat(noisy) & movable
        choices = _choices(sampler, rows, movable)
    else:
        moved, continuous, roams = classify_entries(sampler, rows)
        continuous = continuous & movable
        guided = continuous & (roams and options.epsilon is None)
        noises = (Noise(torch.tensor(sigma)),) * 2
        drawn = movable & ~guided
        drawn &= (moved & ~guided).any() or (~moved & movable)[: rows.input_width].any()
        if not moved[rows.input_width :].any() and not _moves_labels(sampler, rows):
            drawn[rows.input_width :] = False

    pricings = []
    for entries, _ in parts:
        free = continuous[entries].to(rows.flat)
        probe = rows if entries.start == 0 else _with_float_labels(rows)
        pricings.append(measure_price(probe, entries, free, options.rho) if free.any() else None)
        if pricings[-1] is None and drawn is not None:
            drawn[entries] &= ~continuous[entries]
    if y is not None and pricings[-1] is not None and not y.is_floating_point():
        raise InputError(
            "The sampler adds noise to the labels, which are whole numbers. Give numeric labels as "
            'floats; for classes, use the sampler "normal-bernoulli".'
        )

    measured = 1.0 if pricings[0] is None else pricings[0].power
    power = checked_number("The cost's power", getattr(options.cost, "power", measured), least=1)
    frame = attrs.evolve(rows.frame, budget=options.rho**power)
    rows = Rows(objective, frame, x, y, features)
    blocks = [
        make_block(rows, entries, shape, noise, guided[entries], pricing)
        for (entries, shape), noise, pricing in zip(parts, noises, pricings, strict=False)
        if pricing is not None and guided[entries].any()
    ]
    if drawn is not None and not drawn.any():
        drawn = None
    _check_moves(options, rows, sampler, blocks, choices, drawn, continuous)
    labels_move = (
        any(block.entries.start for block in blocks)
        or (choices is not None and any(choices.on_labels))
        or (drawn is not None and bool(drawn[rows.input_width :].any()))
    )
    if not labels_move:
        frame = attrs.evolve(frame, label_width=0)
    if drawn is not None:
        drawn = drawn[: rows.input_width + frame.label_width].to(rows.flat)
    nats = (
        sum(map(_nats, blocks)) + (len(choices.sizes) if choices else 0) + 8 * (drawn is not None)
    )
    return Space(frame, sampler, blocks, choices, drawn, options.epsilon, _SMOOTHING / nats)


def _nats(block: Block) -> float:
    """Return how far, in nats, the worst case lies from the sampler, up to a logarithm."""
    curvature = torch.as_tensor(block.curvature)
    typical_length = 10 if block.linear else 1
    return block.count + typical_length**2 / float(curvature[curvature > 0].min())


def _with_float_labels(rows: Rows) -> Rows:
    assert rows.y is not None
    return Rows(rows.objective, rows.frame, rows.x, rows.y.to(rows.dtype), rows.features)


def _moves_labels(sampler: Sampler, rows: Rows) -> bool:
    """Look harder for a rare change of label."""
    some = rows.part(slice(max(1, 2**14 // rows.width)))
    return rows.y is not None and bool(
        drawn_moves(sampler, some, 256)[..., rows.input_width :].any()
    )


def _frame(options: Options, y: Tensor | None, features: Tensor) -> Frame:
    shape = features.shape[1:]
    flat = features.reshape(len(features), -1).to(
        torch.promote_types(features.dtype, torch.float32)
    )
    scale = None if options.scale is None else per_entry("scale", options.scale, shape).to(flat)
    bounds = None
    if options.bounds is not None:
        lower, upper = (per_entry("bounds", limit, shape).to(flat) for limit in options.bounds)
        slack = 1e-5 * flat.abs().max()
        if not ((flat >= lower - slack) & (flat <= upper + slack)).all():
            raise InputError(
                f"The features run from {flat.min():g} to {flat.max():g}, and some lie outside "
                "the bounds. Give bounds as (lower, upper), in the units that the model sees."
            )
        bounds = (lower, upper)
    chunk_size = options.chunk_size or max(16, min(8192, _CHUNK_ENTRIES // flat.shape[1]))
    label_width = 0 if y is None else y.shape[1:].numel()
    return Frame(options.cost, 1.0, scale, bounds, label_width, chunk_size)


def _make_sampler(options: Options, rows: Rows, default_sigma: float, seed: int) -> Sampler:
    sigma: Any = default_sigma if options.sigma is None else options.sigma.to(rows.flat)
    if isinstance(sigma, Tensor) and sigma.ndim == 0:
        sigma = float(options.sigma)  # type: ignore[arg-type]
    centre, n_classes = rows.shaped_centre(), rows.objective.n_classes(rows.x, rows.y)
    sampler: Sampler
    if options.sampler is None:
        sampler = make(
            "samplers", own_sampler(options.cost, centre, rows.y, sigma, seed, n_classes)
        )
    else:
        offered = {"xi": centre, "xi_labels": rows.y, "seed": seed, "cost": options.cost}
        offered |= {"n_classes": n_classes, **layout_of(options.cost)}
        if not sets_covariance(options.sampler):
            offered["sigma"] = sigma
        sampler = make("samplers", options.sampler, offered=offered)
    ours, theirs = layout_of(sampler), layout_of(options.cost)
    for name in ours.keys() & theirs.keys():
        if torch.as_tensor(ours[name]).tolist() != torch.as_tensor(theirs[name]).tolist():
            raise InputError(
                f"The sampler has {name} = {ours[name]} and the cost {theirs[name]}. Give it to "
                "one of them only, or the same to both."
            )
    if has_hooks(sampler, "reseed"):
        sampler.reseed(seed)  # type: ignore[attr-defined]
    sampler.reset_mean(centre, rows.y)
    return sampler


def jump_changes(jump: Jump, rows: Rows) -> tuple[slice, Tensor]:
    """Return a jump's place in a move, and the change that each of its options makes there."""
    start = jump.start + rows.input_width * jump.on_labels
    values = jump.values.to(rows.dtype)
    return slice(start, start + values.shape[-1]), values - values[0]


def _choices(sampler: Any, rows: Rows, movable: Tensor) -> Choices | None:
    rows = rows.part(slice(max(1, min(32, 2**14 // rows.width))))
    sampler.reset_mean(rows.shaped_centre(), rows.y)
    jumps: list[Jump] = list(sampler.jumps())
    if (options := sum(len(jump.values) - 1 for jump in jumps)) > MOST_OPTIONS:
        raise InputError(
            f"The sampler lists {options:,} discrete changes of a row, and the limit is "
            f"{MOST_OPTIONS:,}. Merge rare levels, or keep the labels."
        )
    kept, log_stay = [], 0.0
    for index, jump in enumerate(jumps):
        entries, changes = jump_changes(jump, rows)
        if jump.probabilities[0] == 1 or not movable[entries].all():
            continue
        if (
            not jump.on_labels
            and rows.frame.scale is not None
            and (rows.frame.scale[entries] != 1).any()
        ):
            raise InputError(f"Feature {entries.start} is discrete, so its scale must be 1.")
        moves = rows.zeros(len(changes) - 1)
        moves[..., entries] = changes[1:]
        if rows.price(moves).isfinite().any():
            kept.append(index)
        elif jump.probabilities[0] > 0:
            log_stay += math.log(jump.probabilities[0])
    if not kept and not log_stay:
        return None
    sizes = [len(jumps[index].values) for index in kept]
    on_labels = [jumps[index].on_labels for index in kept]
    chances = torch.zeros(len(kept), max(sizes, default=1), dtype=torch.float64)
    for row, index in zip(chances, kept, strict=True):
        row[: len(jumps[index].values)] = torch.tensor(jumps[index].probabilities, dtype=row.dtype)
    singles = [(jump, option) for jump, size in enumerate(sizes) for option in range(1, size)]
    device = rows.flat.device
    return Choices(
        kept,
        sizes,
        on_labels,
        chances.log().to(rows.flat),
        log_stay,
        torch.tensor(singles, dtype=torch.long, device=device).reshape(-1, 2).T,
        torch.tensor(sizes, dtype=torch.long, device=device),
        torch.tensor(on_labels, dtype=torch.bool, device=device),
    )


def _check_moves(
    options: Options,
    rows: Rows,
    sampler: Sampler,
    blocks: list[Block],
    choices: Choices | None,
    drawn: Tensor | None,
    continuous: Tensor,
) -> None:
    name = type(options.cost).__name__
    if not (rows.price(rows.zeros(1)).abs() <= 1e-3).all():
        raise PluginError(f"The cost {name} must be 0 for a row that does not move.")
    if not blocks and drawn is None and not (choices and choices.sizes):
        raise InputError(
            f"Nothing can move: all that the sampler changes is fixed, or forbidden by the cost "
            f"{name}. For the plain loss, use rho=0."
        )
    soft_classes = isinstance(rows.objective.criterion, nn.CrossEntropyLoss)
    if soft_classes and choices and any(choices.on_labels) and rows.y.is_floating_point():  # type: ignore[union-attr]
        raise InputError("For labels to change class, give them as integers, not as one-hot rows.")
    if options.epsilon is None and drawn is not None and (drawn & continuous).sum() > 8:
        warnings.warn(
            f"The noise of {type(sampler).__name__} is bounded or confined, so only its own draws "
            f"are tried. In {int((drawn & continuous).sum())} dimensions they miss the worst "
            "moves, and the risk is too low. Use an unbounded sampler, with bounds= and fixed= "
            "for the limits.",
            stacklevel=2,
        )
