"""Importing the user's agents and plugins."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def load_module(name: str) -> ModuleType:
    """Import `name`, which is a module name or the path of a .py file.

    A module is searched for in the working directory first. A file can import others in its directory.
    """
    path = Path(name).resolve()
    is_file = name.endswith(".py")
    sys.path.insert(0, str(path.parent if is_file else Path.cwd()))
    if not is_file:
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module
