"""Checks the rows that a robust loss is called with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wdro_core.errors import InputError
from wdro_core.robust._model._inputs import Inputs, Key
from wdro_core.robust._model._objective import Objective
from wdro_core.robust._options import RobustOptions

LABELS = "labels"  # the key under which Hugging Face's collators put them


def _tensor(name: str, value: Any, like: Tensor | None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        tensor = torch.as_tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a tensor, not a {type(value).__name__}.") from None
    if like is None:
        return tensor
    floats = like.is_floating_point() and tensor.is_floating_point()
    return tensor.to(like) if floats else tensor.to(like.device)


def _parts(x: Any, like: Tensor | None) -> dict[Key, Any]:
    if isinstance(x, Mapping):
        parts: dict[Key, Any] = {str(key): part for key, part in x.items()}
    elif isinstance(x, tuple | list) and any(
        # A list of arrays is a table of rows. A DataLoader turns a tuple into a list of tensors.
        isinstance(part, Tensor | np.ndarray if isinstance(x, tuple) else Tensor) and part.ndim
        for part in x
    ):
        parts = dict(enumerate(x))
    else:
        return {0: _tensor("x", x, like)}
    for key, part in parts.items():
        inside = part.values() if isinstance(part, Mapping) else part
        if isinstance(part, Mapping | tuple | list) and any(isinstance(i, Tensor) for i in inside):
            raise InputError(f"x[{key!r}] holds tensors of its own. Give each as a part of x.")
    arrays = {key: part for key, part in parts.items() if isinstance(part, np.ndarray)}
    return parts | {key: _tensor(f"x[{key!r}]", part, like) for key, part in arrays.items()}


def _by_row(parts: Mapping[Key, Any]) -> tuple[Key, ...]:
    """Return the keys of the parts that have rows. A first axis of 1 is shared by all rows."""
    sizes = {key: len(p) for key, p in parts.items() if isinstance(p, Tensor) and p.ndim}
    if not sizes:
        raise InputError("x needs a tensor with rows on its first axis.")
    rows = next((size for size in sizes.values() if size != 1), 1)
    if set(sizes.values()) - {rows, 1}:
        listed = ", ".join(f"{size} in {key!r}" for key, size in sizes.items())
        raise InputError(f"The parts of x need the same rows on their first axis: {listed}.")
    lists = [key for key, part in parts.items() if isinstance(part, list) and len(part) == rows]
    return (*(key for key, size in sizes.items() if size == rows), *lists)


def checked_rows(
    objective: Objective, options: RobustOptions, x: Any, y: Any
) -> tuple[Inputs, Tensor | None]:
    """Return the inputs and the labels as tensors, with features that can hold a move."""
    if y is None and isinstance(x, Mapping) and LABELS in x:
        x, y = {key: part for key, part in x.items() if key != LABELS}, x[LABELS]
    plain = isinstance(x, Tensor) and x.is_floating_point()
    like = x if plain else objective.parameter()
    parts = _parts(x, like)
    by_row, moving = _by_row(parts), []
    if objective.layer is None:
        held = options.held_parts(parts)
        free = [key for key in by_row if key not in held and isinstance(parts[key], Tensor)]
        moving = [key for key in free if parts[key].is_floating_point()]
        if not moving:
            _refuse_tokens(objective)
            if len(free) != 1:
                raise InputError("Nothing in x can move: it needs a part of floats, not fixed.")
            moving, dtype = free, torch.get_default_dtype() if like is None else like.dtype
            parts[free[0]] = parts[free[0]].to(dtype)
    inputs, first = Inputs(parts, by_row, tuple(moving)), parts[(moving or by_row)[0]]
    if len(first) and not first.numel():
        raise InputError(f"x needs rows on its first axis, but has the shape {tuple(first.shape)}.")
    y = None if y is None else _tensor("y", y, first)
    if y is not None and y.shape[:1] != first.shape[:1]:
        raise InputError(f"x has {len(first)} rows, but y has the shape {tuple(y.shape)}.")
    return inputs, y


def _refuse_tokens(objective: Objective) -> None:
    for name, module in objective.layers().items():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            raise InputError(
                f"Tokens cannot be moved by a small amount. Move their embeddings: layer={name!r}."
            )


def some_rows(
    objective: Objective, options: RobustOptions, x: Any, y: Any
) -> tuple[Inputs, Tensor | None]:
    """Return checked rows, of which there has to be one."""
    inputs, labels = checked_rows(objective, options, x, y)
    if not len(inputs):
        raise InputError("x has no rows.")
    return inputs, labels


def checked_weights(sample_weight: Any, rows: int) -> Tensor:
    """Return a weight for each row. They are checked where they lie, so the CPU's need no wait."""
    if sample_weight is None:
        return torch.ones(rows, device="cpu")
    weights = _tensor("sample_weight", sample_weight, None).detach()
    if weights.shape not in ((rows,), (rows, 1)):
        raise InputError(f"x has {rows} rows, but sample_weight has shape {tuple(weights.shape)}.")
    if not ((weights >= 0) & weights.isfinite()).all():
        raise InputError("sample_weight must be finite and not negative.")
    return weights.flatten()


def row_weights(sample_weight: Any, x: Inputs, dtype: torch.dtype) -> tuple[Tensor, Tensor | int]:
    """Return weights that sum to 1, and the total before that. A batch may have no weight."""
    if sample_weight is None:
        return torch.full((len(x),), 1 / max(1, len(x)), dtype=dtype, device=x.device), len(x)
    weights = checked_weights(sample_weight, len(x)).to(x.device, dtype)
    total = weights.sum()
    return weights / total.clamp_min(torch.finfo(dtype).tiny), total


def normalised(weights: Tensor) -> Tensor:
    """Scale the weights of a whole data set, which cannot all be 0, to sum to 1."""
    if not weights.sum() > 0:
        raise InputError("Every sample_weight is 0.")
    return weights / weights.sum()


def _recordable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def detached(x: Inputs, y: Tensor | None) -> tuple[Inputs, Tensor | None]:
    """Return the rows as the search needs them: with no history, and fit for autograd."""
    return x.map(_recordable), None if y is None else _recordable(y)


@contextmanager
def searching(objective: Objective) -> Iterator[None]:
    """Put the model in its searching mode. The search needs gradients, even in inference mode."""
    with torch.inference_mode(False), objective.searching():
        yield
