"""Works out, once for each shape of row, which moves the sampler and the cost allow."""

import math
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from wdro_core.errors import InputError, PluginError
from wdro_core.hookspecs import Jump
from wdro_core.numerics import as_number
from wdro_core.numerics.limits import check_limit
from wdro_core.registry import has_hooks, make
from wdro_core.robust._checks import ROUNDING, floating, numbers, per_entry
from wdro_core.robust._model._inputs import Inputs
from wdro_core.robust._model._objective import Objective
from wdro_core.robust._moves._block import MoveBlock
from wdro_core.robust._moves._learned import continuous_entries, learn, survey
from wdro_core.robust._moves._probe import Pricing, make_block, measure_price, noisy_entries
from wdro_core.robust._moves._rows import Frame, MovableRows
from wdro_core.robust._moves._space import Choices, Space, jump_changes
from wdro_core.robust._options import RobustOptions, layout_of, sets_covariance
from wdro_core.robust._samplers._noise import own_sampler

MAX_OPTIONS = 10_000
_SMOOTHING = 2e-3  # about the share of the excess risk that each nat of the default ε takes
_CHUNK_ENTRIES = 2**21  # of inputs, which keeps a network's activations in memory
_FREE = 1e-3  # a price, in budgets, that may be the rounding of 0


def _parts(rows: MovableRows) -> list[tuple[slice, torch.Size]]:
    """Return the place in a move, and the shape, of the inputs and of any labels."""
    labels = [] if rows.y is None else [(slice(rows.input_width, rows.width), rows.y.shape[1:])]
    return [(slice(0, rows.input_width), rows.shape), *labels]


def _price_noise(
    rows: MovableRows, entries: slice, continuous: Tensor, rho: float
) -> Pricing | None:
    free = continuous[entries].to(rows.flat)
    if not free.any():
        return None
    if entries.start == 0 or rows.y is None or rows.y.is_floating_point():
        return measure_price(rows, entries, free, rho)
    as_floats = MovableRows(
        rows.objective, rows.frame, rows.x, rows.y.to(rows.dtype), rows.features
    )
    if measure_price(as_floats, entries, free, rho) is not None:
        raise InputError(
            "The sampler adds noise to the labels, which are whole numbers. Give numeric labels as "
            'floats; for classes, use the sampler "normal-bernoulli".'
        )
    return None


def build_space(
    options: RobustOptions,
    objective: Objective,
    x: Inputs,
    y: Tensor | None,
    features: Tensor,
    seed: int,
) -> Space:
    """Make the sampler for these rows, and find out how it and the cost fit together."""
    options = options.for_parts(x.parts, x.row_shapes())
    rows = MovableRows(objective, _frame(options, y, features), x, y, features)
    movable = nn.functional.pad(options.movable(rows.shape), (0, rows.frame.label_width), value=1)
    sigma = options.rho / math.sqrt(max(1, int(movable[: rows.input_width].sum())))
    sampler, moves, limits = _make_sampler(options, rows, sigma, seed), None, None
    if not has_hooks(sampler, "noise", "jumps"):
        moves = survey(sampler, rows)
        # At the user's ε the sampler's density counts too, and only its own draws carry that.
        if options.epsilon is None and (learned := learn(sampler, rows, moves, sigma)):
            sampler, moves, limits = learned, None, learned.limits

    if moves is None:
        noises = sampler.noise()
        noisy = [noisy_entries(noises[k], shape) for k, (_, shape) in enumerate(_parts(rows))]
        continuous = torch.cat(noisy) & movable
    else:
        continuous = continuous_entries(moves) & movable
    pricings = [_price_noise(rows, part, continuous, options.rho) for part, _ in _parts(rows)]
    measured = 1.0 if pricings[0] is None else pricings[0].power
    power = as_number("The cost's power", getattr(options.cost, "power", measured), least=1)
    frame = attrs.evolve(rows.frame, budget=options.rho**power, limits=limits)
    rows = MovableRows(objective, frame, x, y, features)

    blocks, choices, drawn = [], None, torch.zeros_like(movable)
    if moves is None:
        choices = _choices(sampler, rows, movable)
        blocks = [
            make_block(rows, entries, shape, noise, continuous[entries], pricing)
            for (entries, shape), noise, pricing in zip(
                _parts(rows), noises, pricings, strict=False
            )
            if pricing is not None
        ]
    else:
        drawn = _drawn_entries(rows, moves, movable, continuous, pricings)

    labels_move = any(block.entries.start for block in blocks) or drawn[rows.input_width :].any()
    if not labels_move and not (choices and any(choices.on_labels)):
        frame, drawn = attrs.evolve(frame, label_width=0), drawn[: rows.input_width]
    if not (blocks or drawn.any() or (choices and choices.sizes)):
        raise InputError(
            "Nothing can move: all that the sampler changes is fixed, or forbidden by the cost "
            f"{type(options.cost).__name__}. For the plain loss, use rho=0."
        )
    nats = sum(map(_nats, blocks)) + (len(choices.sizes) if choices else 8 * int(drawn.any()))
    mask = drawn.to(rows.flat) if drawn.any() else None
    classifies = y is not None and bool((floating(y) % 1 == 0).all())
    smoothing = 0.0 if options.per_row else _SMOOTHING / nats
    space = Space(
        frame,
        sampler,
        blocks,
        choices,
        mask,
        options.epsilon,
        smoothing,
        classifies,
        power,
        options.per_row,
    )
    _check_fit(space, rows)
    return space


def _drawn_entries(
    rows: MovableRows,
    moves: Tensor,
    movable: Tensor,
    continuous: Tensor,
    pricings: list[Pricing | None],
) -> Tensor:
    """Return the entries that follow the sampler's plain draws."""
    drawn = movable.clone()  # a feature that was not seen to move may still do so, rarely
    drawn[rows.input_width :] &= moves[..., rows.input_width :].any()
    for (entries, _), pricing in zip(_parts(rows), pricings, strict=True):
        if pricing is None:  # the cost forbids the noise, if there is any
            drawn[entries] &= ~continuous[entries]
    return drawn


def _nats(block: MoveBlock) -> float:
    """Return how far, in nats, the worst case lies from the sampler, up to a logarithm."""
    curvature = torch.as_tensor(block.curvature, device="cpu")
    typical_length = 10 if block.linear else 1
    return block.count + typical_length**2 / float(curvature[curvature > 0].min())


def _frame(options: RobustOptions, y: Tensor | None, features: Tensor) -> Frame:
    shape = features.shape[1:]
    flat = features.reshape(len(features), -1).to(
        torch.promote_types(features.dtype, torch.float32)
    )
    scale = None if options.scale is None else per_entry("scale", options.scale, shape).to(flat)
    bounds = None
    if options.bounds is not None:
        lower, upper = (per_entry("bounds", limit, shape).to(flat) for limit in options.bounds)
        slack = ROUNDING * flat.abs().max()
        if not ((flat >= lower - slack) & (flat <= upper + slack)).all():
            raise InputError(
                f"The features run from {flat.min():g} to {flat.max():g}, and some lie outside "
                "the bounds. Give bounds as (lower, upper), in the units that the model sees."
            )
        bounds = (lower, upper)
    chunk_size = options.chunk_size or max(16, min(8192, _CHUNK_ENTRIES // flat.shape[1]))
    label_width = 0 if y is None else y.shape[1:].numel()
    return Frame(options.cost, 1.0, scale, bounds, label_width, chunk_size)


def _make_sampler(
    options: RobustOptions, rows: MovableRows, default_sigma: float, seed: int
) -> Any:
    sigma: Any = default_sigma if options.sigma is None else options.sigma.to(rows.flat)
    if isinstance(sigma, Tensor) and sigma.ndim == 0:
        sigma = float(options.sigma)  # type: ignore[arg-type]
    centre, n_classes = rows.shaped_centre(), rows.objective.n_classes(rows.x, rows.y)
    if options.sampler is None:
        sampler = make(
            "samplers", own_sampler(options.cost, centre, rows.y, sigma, seed, n_classes)
        )
    else:
        offered: dict[str, Any] = {
            "xi": centre,
            "xi_labels": rows.y,
            "seed": seed,
            "cost": options.cost,
        }
        offered |= {"n_classes": n_classes, **layout_of(options.cost)}
        own = layout_of(options.sampler)
        if "n_continuous_features" in offered and rows.shape and not own:
            rest = rows.shape[-1] - offered["n_continuous_features"]
            offered.setdefault("n_discrete_features", sum(offered.get("groups", [rest])))
        if not sets_covariance(options.sampler):
            offered["sigma"] = sigma
        sampler = make("samplers", options.sampler, offered=offered)
    ours, theirs = layout_of(sampler), layout_of(options.cost)
    for name in ours.keys() & theirs.keys():
        if numbers(name, ours[name]).tolist() != numbers(name, theirs[name]).tolist():
            raise InputError(
                f"The sampler has {name} = {ours[name]} and the cost {theirs[name]}. Give it to "
                "one of them only, or the same to both."
            )
    if has_hooks(sampler, "reseed"):
        sampler.reseed(seed)
    sampler.reset_mean(centre, rows.y)
    return sampler


def _choices(sampler: Any, rows: MovableRows, movable: Tensor) -> Choices | None:
    rows = rows.part(slice(max(1, min(32, 2**14 // rows.width))))
    sampler.reset_mean(rows.shaped_centre(), rows.y)
    jumps: list[Jump] = list(sampler.jumps())
    options = sum(len(jump.values) - 1 for jump in jumps)
    remedy = "Merge rare levels, or keep the labels."
    check_limit("The sampler lists", options, "discrete changes of a row", MAX_OPTIONS, remedy)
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
    chances = torch.zeros(len(kept), max(sizes, default=1), dtype=torch.float64, device="cpu")
    for row, index in zip(chances, kept, strict=True):
        row[: len(jumps[index].values)] = row.new_tensor(jumps[index].probabilities)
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


def _check_fit(space: Space, rows: MovableRows) -> None:
    if not (rows.price(rows.zeros(1)).abs() <= _FREE).all():
        name = type(space.frame.cost).__name__
        raise PluginError(f"The cost {name} must be 0 for a row that does not move.")
    if space.per_row and (space.frame.label_width or space.drawn is not None or space.choices):
        raise InputError(
            "per_row moves numeric features along the gradient, but the sampler "
            f"{type(space.sampler).__name__} changes labels or categories, or is known only by its "
            'draws. Use the cost "norm" with its own sampler, and hold categories with fixed=.'
        )
    one_hot = rows.y is not None and rows.y.is_floating_point()
    classes_change = space.choices and any(space.choices.on_labels)
    if (
        one_hot
        and classes_change
        and isinstance(rows.objective.criterion.function, nn.CrossEntropyLoss)
    ):
        raise InputError("For labels to change class, give them as integers, not as one-hot rows.")
