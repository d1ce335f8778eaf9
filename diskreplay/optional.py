"""Import an optional library, or say how to install it."""

import importlib
from types import ModuleType

from diskreplay.errors import MissingDependency


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, which the package extra named `extra` installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingDependency(
            f"this needs {module}, which did not import ({error}). Install it with: pip install 'diskreplay[{extra}]'"
        ) from error
