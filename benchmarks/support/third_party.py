"""Installs the third-party programs that Spanledger is compared with, each in its own virtual environment."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

INSTALL_DIRECTORY = Path(__file__).resolve().parents[2] / ".peers"


class ThirdPartyPackage(NamedTuple):
    name: str  # of its directory
    requirement: str
    python_version: str  # one for which it and all its dependencies have wheels


def ensure_virtualenv(package: ThirdPartyPackage) -> Path:
    """Return the virtual environment of `package`. Create it if it is missing or has other versions."""
    directory = INSTALL_DIRECTORY / package.name
    marker_path = directory / ".ready"
    description = f"{package.requirement} on Python {package.python_version}"
    if not (marker_path.exists() and marker_path.read_text() == description):
        print(f"installing {description}", file=sys.stderr)
        interpreter = _ensure_interpreter(package.python_version)
        subprocess.run([interpreter, "-m", "venv", "--clear", directory], check=True)
        pip_options = ["--quiet", "--disable-pip-version-check", "--only-binary", ":all:"]
        subprocess.run([directory / "bin/pip", "install", *pip_options, package.requirement], check=True)
        marker_path.write_text(description)
    return directory


def get_base_prefix(virtualenv: Path) -> Path:
    """Return the directory of the Python installation that `virtualenv` was created from."""
    command = [str(virtualenv / "bin/python"), "-c", "import sys; print(sys.base_prefix)"]
    return Path(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip())


def _ensure_interpreter(version: str) -> Path:
    """Return the path of Python `version`: the one on PATH, or else one that micromamba installs."""
    name = f"python{version}"
    path = shutil.which(name)
    # A version manager's shim can be on PATH and yet fail to run.
    if path and subprocess.run([path, "--version"], capture_output=True).returncode == 0:
        return Path(path)
    prefix = INSTALL_DIRECTORY / name
    if not (prefix / "bin/python").exists():
        if not shutil.which("micromamba"):
            raise RuntimeError(f"this benchmark needs {name} on PATH, or micromamba to install it")
        options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, "-p", prefix, f"python={version}"], check=True)
    return prefix / "bin/python"
