"""Do something when another package's module is first imported."""

import sys
from collections.abc import Callable, Collection
from typing import Any

from wrapt import register_post_import_hook


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Give ``action`` this module: now if it is loaded, or else as soon as it has been."""
    register_post_import_hook(action, name)


def before_import(names: Collection[str], action: Callable[[], None]) -> None:
    """Run ``action`` once: now if one of these modules is loaded, or else just before it is."""
    if any(name in sys.modules for name in names):
        action()
    else:
        sys.meta_path.insert(0, _Trigger(names, action))


class _Trigger:
    """An import finder that finds nothing, and leaves the import to the usual ones."""

    def __init__(self, names: Collection[str], action: Callable[[], None]) -> None:
        self._names, self._action = names, action

    def find_spec(self, name: str, *args: Any) -> None:
        if name in self._names:
            self._names = ()
            self._action()
