"""Finds each row's worst move within a radius of its own, by projected gradient ascent.

This is the adversary of Madry et al. (2018), and the Wasserstein ball of order ∞. The projection
is onto the ball and the bounds together, so none of the radius is spent outside the bounds. A
search here has a multiplier of 0, which makes a point's score its loss.
"""

import itertools
import math

import torch
from torch import Tensor

from wdro_core.robust._search._ascent import Path
from wdro_core.robust._search._branches import best_of, far_starts, shuffled
from wdro_core.robust._search._context import EXTRA_STEPS, Effort, Points, Search

_FIRST_STEP = 2.5  # in radii, falling as 1 / √step; from 1.5 to 3 found most on ReLU networks
_START_LENGTH = 0.5  # in radii, at most; rows on a bound often lie on a kink as well
_QUICK_RESCALINGS, _THOROUGH_RESCALINGS = 2, 16
_MOST_STRETCH = 8  # in one rescaling, for bounds that lie wholly inside the ball
_THOROUGH_STEPS = 16
_BISECTIONS = 12  # of the last entry's part
_THOROUGH_STARTS = Effort(starts=4, length=1.0)


def _projected(search: Search, z: Tensor) -> Tensor:
    """Return the multiple of z that has length 1 once it is clipped to the bounds."""
    block, rows = search.space.blocks[0], search.rows
    if rows.room is None:
        return block.unit(z, rows)
    for _ in range(_THOROUGH_RESCALINGS if search.thorough else _QUICK_RESCALINGS):
        z = z / block.length(block.confine(z, rows), rows).clamp_min(1 / _MOST_STRETCH)
    z = block.confine(z, rows)
    return z / block.length(z, rows).clamp_min(1)


def _start(search: Search) -> Tensor:
    """Return a short move toward the middle of what the bounds leave of the ball."""
    block, rows = search.space.blocks[0], search.rows
    if rows.room is None:
        return rows.zeros(1, 1)
    radius = search.space.frame.budget ** (1 / block.power)
    middle = (rows.room[0].clamp_min(-radius) + rows.room[1].clamp_max(radius)) / 2
    return block.confine(block.coordinates(middle[None, None]), rows, _START_LENGTH)


def _stepped(search: Search, z: Tensor, gradient: Tensor, number: int) -> Tensor:
    block, rows = search.space.blocks[0], search.rows
    if block.round:
        step = block.direction(gradient, rows)
    else:
        step = block.start(gradient, rows, z.new_ones(()))
    return _projected(search, z.add(step, alpha=_FIRST_STEP / math.sqrt(max(1, number))))


def _filled(search: Search, gradient: Tensor) -> Tensor:
    """Take the steepest entries to their bounds, one by one, until the radius is spent.

    Under the 1 norm that is a linear loss's worst move, which gradient steps reach only slowly.
    """
    block, rows = search.space.blocks[0], search.rows
    assert rows.room is not None
    radius = search.space.frame.budget ** (1 / block.power)
    full = torch.where(gradient > 0, rows.room[1], rows.room[0]).clamp(-radius, radius)
    ranks = (gradient * block.inverse).abs().argsort(-1, descending=True).argsort(-1)
    count, z = torch.zeros_like(gradient[..., :1]), torch.zeros_like(gradient)
    for halving in range(block.count.bit_length() + _BISECTIONS):
        more = count + block.count / 2**halving
        tried = block.coordinates(full * (more - ranks).clamp(0, 1))
        fits = block.length(tried, rows) <= 1
        count, z = more.where(fits, count), tried.where(fits, z)
    return z


def _climb(search: Search, z: Tensor, steps: int, taken: int = 1) -> Path:
    for number in range(taken, taken + steps):
        tried, gradient = search.differentiate(z)
        yield tried
        z = _stepped(search, z, gradient, number)
    yield z


def ball_paths(search: Search, effort: Effort) -> list[Path]:
    """Return the path from the row, and those from any further starts together.

    The first points of a path are what a lesser effort would have found.
    """
    z = _start(search)
    gradient = search.space.slope(search.rows, search.moves(z))[1]
    paths = [_climb(search, _stepped(search, z, gradient, 0), effort.far_steps)]
    if effort.starts > 1:
        starts = _projected(search, far_starts(search, gradient, effort)[1:])
        paths.append(_climb(search, starts, min(effort.far_steps, EXTRA_STEPS)))
    return paths


def quick_ball_moves(search: Search, effort: Effort) -> Tensor:
    """Return a move for each row. The end of a single path is left for the training pass to try."""
    paths = ball_paths(search, effort)
    if effort.starts > 1:
        z = Points.join([best_of(search, path) for path in paths]).best().z
    else:
        (z,) = (point for point in paths[0] if isinstance(point, Tensor))
    return search.moves(z)[0]


def thorough_ball_points(search: Search, incumbent: Tensor, rounds: int) -> Points:
    """Return each row's best point from many starts, among them its own and others' best so far."""
    origin, gradient = search.origin()
    noise = search.space.masked(search.stream.normal(*gradient.shape))
    starts = [_stepped(search, origin.z, heading, 0) for heading in (gradient, noise)]
    starts += [far_starts(search, gradient, _THOROUGH_STARTS), shuffled(search, incumbent, 2)]
    block = search.space.blocks[0]
    if search.rows.room is not None and not block.round and block.basis.ndim == 1:
        starts.append(_filled(search, search.differentiate(incumbent)[1]))
    ends = best_of(search, _climb(search, _projected(search, torch.cat(starts)), _THOROUGH_STEPS))
    best = Points.join([origin, search.measure(incumbent), ends]).best()
    # Ever shorter steps settle on a kink, around which the first ones only bounce.
    finer = _climb(search, best.z, _THOROUGH_STEPS, taken=(4 * (1 + rounds)) ** 3)
    return best_of(search, itertools.chain([best], finer))
