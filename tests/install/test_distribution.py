"""Installs the committed tree as a user would, from outside the checkout."""

import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from environments import ROOT, Environment

from wdro_core import __version__
from wdro_core.registry import BUILT_IN_PACKAGES

# Pinned first, as the README advises: left to itself pip takes a CUDA build of several gigabytes.
TORCH = "pip install --quiet torch==2.13.0"
MIXED = """python -c "
import torch, wdro_core
xi, labels = torch.ones(100, 13), torch.ones(100, 1)
sampler = wdro_core.make_sampler('mixed-features', xi, labels, 3, 10, 0.1, sigma=0.1)
print(tuple(sampler.sample(10)[0].shape))"
"""


def clone(folder):
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The wheels of `make wheels`, with their checkout gone."""
    folder = tmp_path_factory.mktemp("wheels")
    checkout = clone(folder / "checkout")
    tools = f"BIN={sys.prefix}/bin"
    subprocess.run(["make", "-s", "wheels", tools, "INSTALLED="], cwd=checkout, check=True)
    shutil.move(checkout / "dist", folder)
    shutil.rmtree(checkout)
    return folder / "dist"


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "venv")
    shutil.rmtree(tmp_path / "venv")


def assert_whole_product(environment):
    listing = environment.run("pip check && wdro plugins")
    assert all(name in listing for names in BUILT_IN_PACKAGES.values() for name in names)
    printed = environment.run("wdro example schools && wdro run schools/job.toml")
    assert "664.7" in printed


def test_from_git(environment):
    environment.run(f"{TORCH} && pip install --quiet git+{ROOT.as_uri()}")
    assert_whole_product(environment)


def test_from_wheels_one_plugin_and_then_everything(environment, wheels):
    install = f"pip install --quiet --find-links {wheels}"
    environment.run(f"{TORCH} && {install} 'wdro-plugin-mixed=={__version__}'")
    ours = [line.split("==")[0] for line in environment.run("pip freeze").lower().split()]
    assert [name.replace("_", "-") for name in ours if "wdro" in name] == [
        "wdro-core",
        "wdro-plugin-mixed",
        "wdro-plugin-norm",  # the mixed cost prices continuous moves with it
    ]
    assert "(10, 100, 13)" in environment.run(MIXED)

    environment.run("pip uninstall --quiet --yes wdro-plugin-mixed")
    assert "is not installed" in environment.run(MIXED, check=False)

    environment.run(f"{install} 'wdro=={__version__}'")
    assert_whole_product(environment)


def test_the_bare_core_solves_and_names_its_extras(environment, wheels):
    packages = " ".join(f"'wdro-plugin-{name}=={__version__}'" for name in ("kl", "equality"))
    environment.run(f"pip install --quiet --find-links {wheels} {packages}")
    solve = """python -c "
import numpy as np, wdro_core as w
losses, prior = [w.make_loss('equality', [0.75])], w.make_regularizer('kl', [0.5, 0.5])
print(w.solve(np.array([[0.0, 1.0]]), losses, prior).weights.round(6))"
    """
    assert "[0.25 0.75]" in environment.run(solve)
    for extra, command in {
        "torch": "python -c 'from wdro_core import robustify'",
        "sklearn": "python -c 'import wdro_core.estimators'",
        "files": f"wdro weigh {ROOT}/tests/data/apisrs.csv --match stype --out out.csv "
        f"--population {ROOT}/tests/data/apipop.csv",
    }.items():
        assert f'pip install "wdro-core[{extra}]==' in environment.run(command, check=False)


def test_a_strangers_higher_version_is_not_taken(environment, wheels, tmp_path):
    for name in ("wdro_core", "wdro_plugin_kl"):
        with zipfile.ZipFile(tmp_path / f"{name}-99.0-py3-none-any.whl", "w") as wheel:
            info = f"{name}-99.0.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 99.0\n"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    plan = environment.run(
        f"pip install --dry-run -f {tmp_path} -f {wheels} 'wdro-plugin-kl=={__version__}'"
    ).split("Would install")[1]
    assert f"core-{__version__}" in plan
    assert "99.0" not in plan


@pytest.mark.parametrize("flags", [[], ["--wheel"]], ids=["through-sdist", "direct"])
def test_a_built_root_wheel_holds_pins_and_no_path(tmp_path, flags):
    checkout = clone(tmp_path / "checkout")
    subprocess.run([sys.executable, "-m", "build", *flags], cwd=checkout, check=True)
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        text = "".join(wheel.read(name).decode() for name in wheel.namelist())
    assert str(tmp_path) not in text
    assert "@ file:" not in text
    for path in checkout.glob("plugins/*/pyproject.toml"):
        name = tomllib.loads(path.read_text())["project"]["name"]
        assert f"Requires-Dist: {name}=={__version__}\n" in text
