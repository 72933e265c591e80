"""Holds the lists of plugins, the versions and the direction of imports in step."""

import ast
import importlib
import re
import tomllib

import pytest
from environments import ROOT

import wdro_core
from wdro_core.registry import BUILT_IN_PACKAGES

PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))
EXTENSIONS = sorted(path.parent for path in ROOT.glob("contrib/*/pyproject.toml"))
PACKAGES = [ROOT, ROOT / "wdro_core", *PLUGINS, *EXTENSIONS]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def imports(folder):
    """Yield (module, imported name or None) for each import in a package's source."""
    for path in folder.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((alias.name, None) for alias in node.names)


def test_the_catalog_lists_exactly_the_built_ins():
    declared = {}
    for folder in PLUGINS:
        assert project(folder)["name"] == f"wdro-plugin-{folder.name}"
        for group, names in project(folder)["entry-points"].items():
            kind = declared.setdefault(group.removeprefix("wdro."), {})
            kind.update(dict.fromkeys(names, project(folder)["name"]))
    assert declared == BUILT_IN_PACKAGES


@pytest.mark.parametrize("folder", PACKAGES, ids=lambda folder: folder.name)
def test_one_local_version_pinned_exactly(folder):
    assert project(folder)["version"] == wdro_core.__version__
    assert "+" in wdro_core.__version__
    for requirement in project(folder).get("dependencies", []):
        if requirement.startswith("wdro"):
            assert requirement.endswith(f"=={wdro_core.__version__}")


@pytest.mark.parametrize("folder", PACKAGES[1:], ids=lambda folder: folder.name)
def test_licence_and_types_ship(folder):
    assert (folder / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert list(folder.glob("src/*/py.typed"))


def test_the_root_and_the_core_agree_on_dask():
    root, core = (project(folder)["optional-dependencies"] for folder in PACKAGES[:2])
    assert root["dask"] == core["dask"]


def test_the_core_imports_no_plugin():
    assert not [name for name, _ in imports(ROOT / "wdro_core") if name.startswith("wdro_plugin")]


@pytest.mark.parametrize("folder", PLUGINS + EXTENSIONS, ids=lambda folder: folder.name)
def test_plugins_import_only_public_names_of_what_they_declare(folder):
    declared = [project(folder)["name"], *project(folder)["dependencies"]]
    own, *others = (re.split(r"[\[=<>]", name)[0].replace("-", "_") for name in declared)
    for module, name in imports(folder):
        if module.startswith("wdro") and module.split(".")[0] != own:
            assert module.split(".")[0] in others
            assert "._" not in module
            public = importlib.import_module(module)
            assert name is None or name in (dir(public) if public is wdro_core else public.__all__)
