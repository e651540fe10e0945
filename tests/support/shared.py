"""Third-party test data in ../shared, which is never committed."""

from pathlib import Path

import pytest

SHARED_DIRECTORY = Path(__file__).resolve().parents[3] / "shared"


def require_shared_path(*parts):
    """Return the path of `parts` in SHARED_DIRECTORY, or skip the test if it does not exist."""
    path = SHARED_DIRECTORY.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"../shared/{'/'.join(parts)} is absent")
    return path
