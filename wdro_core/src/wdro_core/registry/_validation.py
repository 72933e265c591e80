"""Checks a component's methods against the hookspecs."""

import inspect
from collections.abc import Iterable

import pluggy

from wdro_core.errors import PluginError
from wdro_core.hookspecs import PROJECT
from wdro_core.registry._kinds import Kind, kind_named

_passed: set[tuple[object, ...]] = set()


class _Manager(pluggy.PluginManager):
    """Takes methods for hooks by their names, so that components need no decorator."""

    def __init__(self, kind: Kind) -> None:
        super().__init__(PROJECT)
        self._hooks = kind.hooks
        self.add_hookspecs(kind.required_spec)
        self.add_hookspecs(kind.optional_spec)

    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        if name not in self._hooks or not inspect.isroutine(getattr(plugin, name, None)):
            return None
        return pluggy.HookimplOpts(
            wrapper=False,
            hookwrapper=False,
            optionalhook=False,
            tryfirst=False,
            trylast=False,
            specname=None,
        )


def check_hooks(kind: str, component: object, label: str | None = None) -> None:
    """Raise `PluginError` unless the component has every required hook, all rightly declared."""
    of = kind_named(kind)
    methods = [getattr(component, hook, None) for hook in of.hooks]
    # Objects of one class share their functions, so one verdict serves them all.
    shared = all(method is None or inspect.ismethod(method) for method in methods)
    key = (of.plural, *(getattr(method, "__func__", None) for method in methods))
    if shared and key in _passed:
        return
    _check(of, component, label or f"{of.singular} {type(component).__name__}")
    if shared:
        _passed.add(key)


def _check(of: Kind, component: object, label: str) -> None:
    for hook, arguments in of.hooks.items():
        method = getattr(component, hook, None)
        expected = f"{hook}({', '.join(arguments)})"
        if method is None and hook not in of.required:
            continue
        if not callable(method):
            raise PluginError(f"The {label} has no method {expected}.")
        signature = inspect.signature(method)
        if not _takes_in_order(signature, arguments):
            raise PluginError(
                f"The {label} declares {hook}({', '.join(signature.parameters)}), "
                f"but the hook is {expected}."
            )
    try:
        # A manager each, since two components in one manager would answer for each other.
        _Manager(of).register(component, label)
    except pluggy.PluginValidationError as error:
        hooks = "; ".join(f"{hook}({', '.join(names)})" for hook, names in of.hooks.items())
        raise PluginError(f"{error}\nThe hooks of a {of.singular} are: {hooks}.") from error


def _takes_in_order(signature: inspect.Signature, arguments: tuple[str, ...]) -> bool:
    # pluggy lets an implementation drop or reorder arguments, but solvers call by position.
    try:
        bound = signature.bind(*arguments).arguments
    except TypeError:
        return False
    return all(name == given for name, given in bound.items() if name in arguments)


def has_hooks(component: object, *hooks: str) -> bool:
    """Say whether a component offers all of these optional hooks."""
    return all(callable(getattr(component, hook, None)) for hook in hooks)


def require_hooks(component: object, hooks: Iterable[str], needed_by: str) -> None:
    """Raise `PluginError`, naming both sides, unless the component offers these hooks."""
    if missing := [hook for hook in hooks if not has_hooks(component, hook)]:
        raise PluginError(
            f"{needed_by} needs the hook{'s' * (len(missing) > 1)} {', '.join(missing)}, "
            f"which {type(component).__name__} does not have."
        )
