"""Builds `wdro`, which holds no code and depends on the core and on every built-in plugin.

A wheel or sdist made for shipping pins those packages to its own version. An installer that works
from a checkout (`pip install .`, `pip install git+URL`) has no wheels of them to meet the pins, so
it is pointed at their folders. Installers are told apart by asking for the metadata first.
"""

import os
from pathlib import Path
from typing import Any

import hatchling.build
from hatchling.build import build_sdist as build_sdist
from hatchling.builders.wheel import WheelBuilder
from hatchling.metadata.plugin.interface import MetadataHookInterface

CORE = "wdro-core[files,report,sklearn,torch]"
# hatchling executes this file anew to load the hook, so a module variable would not reach it.
FROM_CHECKOUT = "WDRO_BUILD_FROM_CHECKOUT"


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root)
        folders = {CORE: root / "wdro_core"}
        for project in sorted(root.glob("plugins/*/pyproject.toml")):
            folders[f"wdro-plugin-{project.parent.name}"] = project.parent
        if FROM_CHECKOUT in os.environ:
            metadata["dependencies"] = [f"{name} @ {at.as_uri()}" for name, at in folders.items()]
        else:
            metadata["dependencies"] = [f"{name}=={metadata['version']}" for name in folders]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: dict[str, Any] | None = None
) -> str:
    os.environ[FROM_CHECKOUT] = "1"
    builder = WheelBuilder(str(Path.cwd()))
    folder = Path(metadata_directory, f"{builder.artifact_project_id}.dist-info")
    folder.mkdir()
    text = builder.config.core_metadata_constructor(builder.metadata)
    (folder / "METADATA").write_text(text, encoding="utf-8")
    return folder.name


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    if metadata_directory is not None:  # PEP 517: the wheel must repeat the prepared metadata
        os.environ[FROM_CHECKOUT] = "1"
    return hatchling.build.build_wheel(wheel_directory, config_settings)
