"""Throwaway virtual environments, for tests that install something."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


class Environment:
    """A virtual environment with nothing in it but pip."""

    def __init__(self, folder, with_pip=True):
        venv.create(folder, with_pip=with_pip, symlinks=True)
        self.bin = folder / "bin"
        self.variables = os.environ | {"PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}"}
        self.variables.pop("PYTHONPATH", None)

    def run(self, script, cwd=None, check=True):
        """Run shell lines as if the environment were activated, and return what they print."""
        done = subprocess.run(
            ["bash", "-e", "-c", script],
            cwd=cwd or self.bin.parent,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (done.returncode == 0) == check, f"{script}\n{done.stdout[-6000:]}"
        return done.stdout


class Overlay(Environment):
    """Sees all that the tests' own environment has, and keeps what is installed to itself."""

    def __init__(self, folder):
        super().__init__(folder, with_pip=False)
        beneath = sysconfig.get_path("purelib")
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        (packages / "beneath.pth").write_text(f"import site; site.addsitedir({beneath!r})\n")
        for command, module, function in [
            ("pip", "pip._internal.cli.main", "main"),
            ("pytest", "pytest", "main"),
            ("torchrun", "torch.distributed.run", "main"),
            ("wdro", "wdro_core.cli", "main"),
        ]:
            script = self.bin / command
            script.write_text(
                f"#!{self.bin / 'python'}\nfrom {module} import {function}\n"
                f"if __name__ == '__main__':\n    raise SystemExit({function}())\n"
            )
            script.chmod(0o755)
