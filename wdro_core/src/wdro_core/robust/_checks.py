"""Checks of the arrays that users give."""

from typing import Any

import torch
from torch import Tensor

from wdro_core.errors import InputError

ROUNDING = 1e-5  # relative: what float32 leaves after some arithmetic


def numbers(name: str, value: Any) -> Tensor:
    """Return a number, a list or an array as a float64 tensor on the CPU."""
    try:
        return torch.as_tensor(value, dtype=torch.float64, device="cpu").detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a number or an array of numbers: {error}") from None


def per_entry(name: str, value: Tensor, row_shape: torch.Size) -> Tensor:
    """Spread a value over the entries of one flattened row."""
    try:
        return value.broadcast_to(row_shape or (1,)).flatten()
    except RuntimeError:
        raise InputError(
            f"{name} has the shape {tuple(value.shape)}, which does not fit a row of shape "
            f"{tuple(row_shape)}. Give one number, or one for each feature."
        ) from None


def as_tensor(values: Any) -> Tensor:
    """Return a tensor. Unlike torch's function, this never moves one to the default device."""
    return values if isinstance(values, Tensor) else torch.as_tensor(values)


def cpu_float64(values: Tensor) -> Tensor:
    """Return values as float64 on the CPU. Some devices have no such type."""
    return values.cpu().double()


def floating(values: Any) -> Tensor:
    """Return a tensor that can hold noise: whole numbers take torch's default float type."""
    tensor = as_tensor(values)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def positive_definite(name: str, value: Any) -> Tensor:
    """Return the Cholesky factor of a matrix that has to be symmetric and positive definite."""
    matrix = numbers(name, value)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"{name} must be a square matrix, not of shape {tuple(matrix.shape)}.")
    factor: Tensor
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed or not (matrix - matrix.T).abs().max() <= ROUNDING * matrix.abs().max():
        raise InputError(
            f"{name} must be symmetric and positive definite. If features are collinear, add a "
            "small number to its diagonal."
        )
    return factor
