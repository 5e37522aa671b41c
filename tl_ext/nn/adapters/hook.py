"""Tells PEFT of our layers as soon as both are imported, in either order.

PEFT takes another package's layers only through each config, which loaders make out of the user's sight.
"""

import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def watch_for_peft() -> None:
    if sys.modules.get("peft"):
        _extend_peft()
    else:
        sys.meta_path.insert(0, _Finder())


def _extend_peft() -> None:
    """A PEFT that lacks what we extend must still import. It then refuses our layers as any that it does not know."""
    with suppress(ImportError, AttributeError):
        from .injection import extend_peft

        extend_peft()


class _Finder:
    def find_spec(self, name: str, *arguments: Any, **options: Any) -> ModuleSpec | None:
        """What the finders after it find, with a loader that goes on to extend it."""
        if name != "peft":
            return None
        others = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, *arguments, **options) for each in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_extend(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _extend_peft()

            spec.loader.exec_module = execute_and_extend  # type: ignore[method-assign]
        return spec
