"""The errors that wdro raises. Each says what is wrong, in the user's terms, and what to do."""

from typing import Any

__all__ = ["ConvergenceError", "InfeasibleError", "InputError", "PluginError", "WdroError"]


class WdroError(Exception):
    """Base of every error that wdro raises on purpose."""


class PluginError(WdroError):
    """A component is unknown, missing, broken, wrongly configured or lacks a needed hook."""


class InputError(WdroError, ValueError):
    """Data or arguments that cannot be used as given."""


class InfeasibleError(WdroError):
    """No weights meet the targets and bounds together."""

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.__dict__.update(details)


class ConvergenceError(WdroError):
    """A solver stopped short of its tolerance, or its draws cannot support an estimate."""
