"""pluggy's markers, and the one hook through which wrappers see all the others."""

from typing import Any, Protocol

import pluggy

PROJECT = "wdro"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class WrapperHooks(Protocol):
    """What a wrapper passed to `instrument` implements, under `@hookimpl(wrapper=True)`."""

    @hookspec(firstresult=True)
    def call_hook(self, component: Any, hook: str, arguments: dict[str, Any]) -> Any:
        """Call the method `hook` of `component` with `arguments`."""
