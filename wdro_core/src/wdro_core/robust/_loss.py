"""The module that users call."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import Joinable, JoinHook

from wdro_core.errors import InputError
from wdro_core.robust import _distributed, _tracker
from wdro_core.robust._batch import checked_rows, row_weights
from wdro_core.robust._draws import Draws
from wdro_core.robust._estimate import step_effort
from wdro_core.robust._objective import Function, Objective
from wdro_core.robust._options import Options
from wdro_core.robust._results import Diagnostics, Risk, WorstCase
from wdro_core.robust._rows import Rows, joined
from wdro_core.robust._solve import Solution, solve_fully, worst_moves
from wdro_core.robust._space import Space, build_space
from wdro_core.robust._step import batch_draws, first_worth, representatives, with_gradient
from wdro_core.robust._streams import derive

STATE_FORMAT = 1
_MOST_SHAPES = 256
_ROWS_AT_ONCE = 1024


class RobustLoss(nn.Module, Joinable):
    """A criterion and a model, as their worst mean loss within a radius. `robustify` makes one.

    Its parameters are the model's and the criterion's. λ is state: it moves when the module is
    called in training mode with gradients on.
    """

    def __init__(
        self, criterion: Function, model: Function | None, options: Options, seed: int
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        self.criterion, self.model = criterion, model
        self._options, self._seed = options, derive(seed)
        self._steps = self._evaluations = 0
        self._budget = math.nan
        self._smoothing = math.nan
        self._state: Tensor | None = None
        self._spaces: dict[object, Space] = {}
        self._wrapper: list[Any] = []  # in a list, so that it is no submodule
        self._objective()

    @property
    def rho(self) -> float:
        """The radius."""
        return self._options.rho

    @property
    def lam(self) -> float:
        """The tracked λ. Reading it waits for the device."""
        return self.diagnostics().lam

    def extra_repr(self) -> str:
        """Describe the radius and the cost."""
        return f"rho={self.rho:g}, cost={type(self._options.cost).__name__}"

    def _objective(self) -> Objective:
        return Objective(self.criterion, self.model, self._options.layer)

    def _rows(self, objective: Objective, x: Tensor, y: Tensor | None) -> tuple[Space, Rows]:
        x, y = x.detach(), None if y is None else y.detach()
        size = self._options.chunk_size or _ROWS_AT_ONCE
        features = (
            x if objective.layer is None else joined([*map(objective.features, x.split(size))])
        )
        key = (features.shape[1:], features.dtype, x.device, y is None or (y.shape[1:], y.dtype))
        if key not in self._spaces:
            if not features.isfinite().all():
                raise InputError("x has missing or infinite values. Drop or fill them first.")
            if len(self._spaces) >= _MOST_SHAPES:
                self._spaces.clear()
            seed = derive(self._seed, "sampler", _distributed.rank())
            self._spaces[key] = build_space(self._options, objective, x, y, features, seed)
        space = self._spaces[key]
        return space, Rows(objective, space.frame, x, y, features)

    def forward(self, x: Tensor, y: Tensor | None = None, sample_weight: Any = None) -> Tensor:
        """Estimate the robust risk of a batch at the tracked λ, ready for `backward`.

        Args:
            x: The inputs, with rows on the first axis.
            y: The labels, or None.
            sample_weight: A weight for each row. The risk is a weighted mean.
        """
        objective = self._objective()
        x, y = checked_rows(objective, x, y)
        tracking = self.training and torch.is_grad_enabled()
        if self.rho == 0:
            return _plain(objective, x, y, sample_weight)
        if len(x) == 0:
            risk = _plain(objective, x, y, sample_weight)
        else:
            risk = self._estimate(objective, x, y, sample_weight, tracking)
        wrapper = _distributed.wrapper_of(self.model)
        if wrapper is not None and tracking and risk.requires_grad:
            _distributed.check_join(wrapper, self)
            self._wrapper = [wrapper]
            _distributed.after_backward(risk, lambda: self._exchange(len(x) > 0))
        return risk

    def _estimate(
        self, objective: Objective, x: Tensor, y: Tensor | None, sample_weight: Any, tracking: bool
    ) -> Tensor:
        # Evaluation has a stream of its own, so that it never changes the course of training.
        self._steps += tracking
        self._evaluations = 0 if tracking else self._evaluations + 1
        seed = derive(self._seed, _distributed.rank(), self._steps, self._evaluations)
        with _searching(objective, x, y) as (inputs, labels):
            space, rows = self._rows(objective, inputs, labels)
            weights, total = row_weights(sample_weight, x, rows.dtype)
            effort = step_effort(space, self._options.steps, self._options.draws)
            state = self._state
            if state is None:
                worth_at_first = first_worth(space, rows, weights, effort, seed)
                state = _tracker.initial_state(
                    worth_at_first, weights.new_tensor(float(total) or 1)
                )
            state = state.to(weights)
            worth = state[0].exp()
            epsilon = space.epsilon(worth)
            draws, plain, luck = batch_draws(space, rows, worth, effort, seed)
            if tracking:
                self._state, worth, chances = _tracker.advance(
                    state, draws, plain, weights, total, epsilon, space.lumpy
                )
                factor = objective.mean_factor(y, weights)
            else:
                chances, factor = draws.chances(worth, epsilon), objective.mean_factor(y, weights)
            if tracking or self._state is None:
                self._budget, self._smoothing = space.frame.budget, space.smoothing
            value = draws.risk(weights, worth, epsilon)
            if isinstance(total, Tensor):
                value = value * (total > 0)
            which, shares = representatives(space, chances, luck)
        risk = with_gradient(value, rows, x, draws.take(which), shares * weights)
        return risk if factor is None else risk * factor

    def _solve(self, space: Space, rows: Rows, sample_weight: Any) -> tuple[Solution, Risk]:
        weights = _whole_weights(sample_weight, rows.x, rows.dtype)
        solution = solve_fully(space, rows, weights, derive(self._seed, "risk"))
        factor, budget = rows.objective.mean_factor(rows.y, weights), space.frame.budget
        unit = 1.0 if factor is None else float(factor)
        spent = solution.draws.mean(solution.draws.prices, solution.chances, solution.weights)
        return solution, Risk(
            rho=self.rho,
            value=unit * solution.value,
            empirical=unit * solution.empirical,
            lam=0.0 if solution.slack else unit * float(solution.worth) / budget,
            budget=budget,
            spent=float(spent) * budget,
            epsilon=float(solution.epsilon),
            effective_draws=solution.effective_draws,
        )

    def risk(self, x: Tensor, y: Tensor | None = None, sample_weight: Any = None) -> Risk:
        """Return the robust risk of these rows, with λ solved on them and the model in eval mode.

        It changes nothing in the model or in the course of training.

        Raises:
            ConvergenceError: If the worst case is infinite, or the draws cannot support it.
        """
        if self.rho == 0:
            return self.worst_case(x, y, sample_weight).risk
        objective = self._objective()
        with _searching(objective, *_some_rows(objective, x, y)) as (x, y):
            return self._solve(*self._rows(objective, x, y), sample_weight)[1]

    def worst_case(
        self, x: Tensor, y: Tensor | None = None, sample_weight: Any = None
    ) -> WorstCase:
        """Return the moved points and their probabilities that attain `risk`."""
        objective = self._objective()
        with _searching(objective, *_some_rows(objective, x, y)) as (x, y):
            if self.rho == 0:
                return _unmoved(objective, x, y, sample_weight)
            space, rows = self._rows(objective, x, y)
            solution, risk = self._solve(space, rows, sample_weight)
            draws, chances = worst_moves(space, rows, solution)
            points = rows.points(draws.moves).view(len(chances), *rows.features.shape)
            labels, costs = rows.labels(draws.moves), draws.prices * risk.budget
            return WorstCase(points.to(rows.features), labels, chances, draws.losses, costs, risk)

    def solved(self, x: Tensor, y: Tensor | None = None, sample_weight: Any = None) -> Tensor:
        """Return `risk` as a tensor with a gradient, for full-batch optimisers such as L-BFGS.

        Every call uses the same random numbers and solves for λ, so it costs as much as `risk`.
        """
        objective = self._objective()
        x, y = _some_rows(objective, x, y)
        if self.rho == 0:
            return _plain(objective, x, y, sample_weight)
        with _searching(objective, x, y):
            space, rows = self._rows(objective, x, y)
            solution, _ = self._solve(space, rows, sample_weight)
            draws, chances = worst_moves(space, rows, solution)
            weights = solution.weights.to(chances)
            factor = objective.mean_factor(y, weights)
        risk = with_gradient(chances.new_tensor(solution.value), rows, x, draws, chances * weights)
        return risk if factor is None else risk * factor

    def compute(
        self,
        x: Tensor,
        y: Tensor | None,
        zeta: Tensor,
        zeta_labels: Tensor | None,
        lam: float | Tensor,
        sample_weight: Any = None,
    ) -> Tensor:
        """Return λρ^power + ε · mean log mean exp((L − λc) / ε) over the caller's own draws.

        Args:
            x: The rows.
            y: Their labels, or None.
            zeta: Draws around `x`, or around the layer's output, behind a leading axis.
            zeta_labels: Their labels. None keeps `y`.
            lam: λ. The result is differentiable in it.
            sample_weight: A weight for each row.
        """
        objective = self._objective()
        x, y = _some_rows(objective, x, y)
        if self.rho == 0:
            return _plain(objective, x, y, sample_weight)
        with objective.searching():
            space, rows = self._rows(objective, x, y)
        if zeta.shape[1:] != rows.features.shape or (
            zeta_labels is not None and (y is None or zeta_labels.shape != (len(zeta), *y.shape))
        ):
            raise InputError(
                "zeta and zeta_labels need the shapes of x and y, behind one more axis."
            )
        worth = torch.as_tensor(lam, dtype=rows.dtype, device=x.device) * space.frame.budget
        epsilon = space.epsilon(worth.detach())
        if not (worth >= 0 and epsilon > 0):
            raise InputError("lam must be above 0, or at least 0 if epsilon is given.")
        moves = zeta.reshape(len(zeta), rows.count, -1) - rows.flat
        moves = moves if space.frame.scale is None else moves / space.frame.scale
        label_width = 0
        if zeta_labels is not None and y is not None:
            y = y.to(torch.promote_types(y.dtype, zeta_labels.dtype))
            changes = (zeta_labels.to(moves) - y.to(moves)).reshape(len(zeta), rows.count, -1)
            moves, label_width = torch.cat([moves, changes], -1), changes.shape[-1]
        frame = attrs.evolve(space.frame, label_width=label_width)
        rows = Rows(objective, frame, rows.x, y, rows.features)
        losses = rows.training_loss(moves, x)
        log_weights = torch.full_like(losses, -math.log(len(zeta)))
        weights = _whole_weights(sample_weight, x, rows.dtype)
        draws = Draws.usable(moves, losses, rows.price(moves), log_weights)
        risk, factor = draws.risk(weights, worth, epsilon), objective.mean_factor(y, weights)
        return risk if factor is None else risk * factor

    def diagnostics(self) -> Diagnostics:
        """Return λ, the budget spent and the effective draws. This waits for the device."""
        if self.rho == 0:
            return Diagnostics(0, math.inf, 0.0, 0.0, 0.0, 1.0)
        if self._state is None:
            raise InputError(
                "There is no λ before the first training step. For any rows, use risk."
            )
        state = dict(zip(_tracker.FIELDS, self._state.tolist(), strict=True))
        worth = math.exp(state["log_worth"])
        return Diagnostics(
            steps=self._steps,
            lam=worth / self._budget,
            budget=self._budget,
            spent=state["spent"] * self._budget,
            epsilon=self._options.epsilon or worth * self._smoothing,
            effective_draws=state["effective_draws"],
        )

    def get_extra_state(self) -> Tensor:
        """Return the format, the position in the random stream and λ's state, as one tensor."""
        header = [STATE_FORMAT, self._seed, self._steps, self._budget, self._smoothing]
        tracked = [0.0] * len(_tracker.FIELDS) if self._state is None else self._state.tolist()
        known = self._state is not None
        values = [*(value if math.isfinite(value) else 0 for value in header), known, *tracked]
        return torch.tensor(values, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        """Resume from what `get_extra_state` returned, in this release or an earlier one."""
        if not isinstance(state, Tensor) or state.ndim != 1 or not len(state):
            raise InputError("This state_dict was not saved by a robust loss.")
        if state[0] != STATE_FORMAT or len(state) != 6 + len(_tracker.FIELDS):
            raise InputError(
                f"This robust loss was saved in format {state[0]:g}, and this release reads format "
                f"{STATE_FORMAT}. Upgrade wdro, or load the model's own state_dict alone."
            )
        _, seed, steps, self._budget, self._smoothing, known = state[:6].tolist()
        self._seed, self._steps, self._evaluations = int(seed), int(steps), 0
        self._state = state[6:].clone() if known else None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_spaces": {}, "_wrapper": []}  # type: ignore[no-untyped-call]

    def _exchange(self, took_a_step: bool) -> None:
        wrapper = self._wrapper[0] if self._wrapper else _distributed.wrapper_of(self.model)
        group = None if wrapper is None else wrapper.process_group
        like = torch.zeros(0, device=self.join_device) if self._state is None else self._state
        ours = self._state if took_a_step else None
        mean = _distributed.averaged(ours, like.to(self.join_device), group)
        self._state = mean if self._state is None else mean.where(mean.isfinite(), self._state)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """Return what `torch.distributed.algorithms.Join` runs once this process has no batches."""
        return _distributed.Listening(lambda: self._exchange(False)) if self.rho else JoinHook()

    @property
    def join_device(self) -> torch.device:
        """The device on which λ is exchanged."""
        return next(self.parameters()).device

    @property
    def join_process_group(self) -> Any:
        """The group among which λ is shared."""
        wrapper = self._wrapper[0] if self._wrapper else _distributed.wrapper_of(self.model)
        return torch.distributed.group.WORLD if wrapper is None else wrapper.process_group


@contextmanager
def _searching(
    objective: Objective, x: Tensor, y: Tensor | None
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Put the model in its searching mode. The search needs gradients, even in inference mode."""
    with torch.inference_mode(False), objective.searching():
        yield (
            x.clone() if x.is_inference() else x,
            y.clone() if y is not None and y.is_inference() else y,
        )


def _some_rows(objective: Objective, x: Any, y: Any) -> tuple[Tensor, Tensor | None]:
    x, y = checked_rows(objective, x, y)
    if not len(x):
        raise InputError("x has no rows.")
    return x, y


def _whole_weights(sample_weight: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    weights, total = row_weights(sample_weight, x, dtype)
    if not total > 0:
        raise InputError("Every sample_weight is 0.")
    return weights


def _plain(objective: Objective, x: Tensor, y: Tensor | None, sample_weight: Any) -> Tensor:
    outputs = objective.outputs(x)
    losses = objective.losses(outputs, y, len(x))
    weights, _ = row_weights(sample_weight, x, torch.promote_types(losses.dtype, torch.float32))
    if not len(x):
        return losses.sum()
    factor = objective.mean_factor(y, weights)
    if sample_weight is None and factor is not None:
        own: Tensor = objective.criterion(outputs, y)
        return own
    mean = losses.mean() if sample_weight is None else (losses * weights).sum()
    return mean if factor is None else mean * factor


def _unmoved(objective: Objective, x: Tensor, y: Tensor | None, sample_weight: Any) -> WorstCase:
    features = objective.features(x)
    losses = objective.losses(objective.search_outputs(x, features.clone()), y, len(x))
    weights = _whole_weights(sample_weight, x, losses.dtype)
    factor = objective.mean_factor(y, weights)
    mean = losses.mean() if sample_weight is None else (losses * weights).sum()
    value = float(mean if factor is None else mean * factor)
    risk = Risk(0.0, value, value, math.inf, 0.0, 0.0, 0.0, 1.0)
    labels, ones = None if y is None else y[None], torch.ones_like(losses)[None]
    return WorstCase(features[None], labels, ones, losses[None], 0 * ones, risk)
