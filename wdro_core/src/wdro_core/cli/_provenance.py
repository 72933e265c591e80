"""The facts that a report gives to reproduce a run."""

import hashlib
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

from wdro_core.registry import Source

_LIBRARIES = {"numpy": "NumPy", "scipy": "SciPy", "sklearn": "scikit-learn", "torch": "PyTorch"}


def provenance(seed: int, inputs: Iterable[Path], components: Iterable[Source]) -> dict[str, str]:
    facts = {"Seed": str(seed)}
    for source in components:
        origin = f"{source.package} {source.version}" if source.package else "registered in Python"
        facts[f"{source.kind.singular.capitalize()} {source.name}"] = origin
    libraries = [
        f"{name} {sys.modules[module].__version__}"
        for module, name in _LIBRARIES.items()
        if module in sys.modules
    ]
    facts["Libraries"] = ", ".join([f"Python {platform.python_version()}", *libraries])
    files = [path for path in inputs if path.is_file()]
    names = [path.name for path in files]
    for path in files:  # a client has no use for the analyst's folders, unless two names clash
        facts[f"SHA-256 of {path.name if names.count(path.name) == 1 else path}"] = _digest(path)
    return facts


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
