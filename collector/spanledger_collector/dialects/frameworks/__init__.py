"""The dialects of individual frameworks, which override the general conventions for their own emitters.

Every module in this package must define `DIALECT`, and is discovered automatically. If the patterns of
several dialects match an emitter, the first by module name is used. The parent package's docstring shows how
to add one.
"""

import importlib
import pkgutil

from spanledger_collector.dialects.dialect import Dialect

FRAMEWORKS: tuple[Dialect, ...] = tuple(
    importlib.import_module(module_name).DIALECT
    for module_name in sorted(module.name for module in pkgutil.iter_modules(__path__, f"{__name__}."))
)
