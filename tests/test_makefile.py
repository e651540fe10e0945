"""The Makefile's check of the Python version."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


@pytest.fixture
def checkout(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def write_fake_python(path, version):
    """Write an executable that runs `-c CODE` with sys.version_info set to `version`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "import sys; sys.version_info = {version}; $2"\n')
    path.chmod(0o755)
    return path


def create_fake_venv(checkout, version):
    write_fake_python(checkout / ".venv/bin/python", version)
    (checkout / ".venv/pyvenv.cfg").touch()


def run_make(checkout, python):
    # Without MAKEFLAGS and MAKELEVEL, which an enclosing `make test` exports.
    return subprocess.run(
        ["make", "--dry-run", "demo", f"PYTHON={python}"],
        cwd=checkout,
        env={"PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
    )


def get_error_line(result):
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert "needs Python 3.15 or later" in line
    return line


@pytest.mark.parametrize("version", [(2, 7, 18), (3, 9, 0), (3, 14, 8)])
def test_make_rejects_older_python(checkout, version):
    python = write_fake_python(checkout / "python", version)
    assert "make PYTHON=python3.15" in get_error_line(run_make(checkout, python))


def test_make_rejects_missing_python(checkout):
    assert "make PYTHON=python3.15" in get_error_line(run_make(checkout, checkout / "missing"))


def test_make_rejects_venv_of_older_python(checkout):
    create_fake_venv(checkout, (3, 14, 8))
    assert "remove .venv" in get_error_line(run_make(checkout, sys.executable))


@pytest.mark.parametrize("version", [(3, 15, 0), (3, 16, 0)])
def test_make_creates_venv_with_supported_python(checkout, version):
    python = write_fake_python(checkout / "python", version)
    result = run_make(checkout, python)
    assert result.returncode == 0, result.stderr
    assert f"{python} -m venv .venv" in result.stdout


def test_make_uses_supported_venv_despite_older_default_python(checkout):
    create_fake_venv(checkout, (3, 15, 0))
    result = run_make(checkout, write_fake_python(checkout / "python", (3, 11, 2)))
    assert result.returncode == 0, result.stderr
    assert "-m venv" not in result.stdout
