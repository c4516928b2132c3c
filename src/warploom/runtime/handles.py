"""Names for the instances of Scripts. A graph of torch's can hold a name, but not an object."""

from __future__ import annotations

import itertools
from typing import Any
from weakref import WeakValueDictionary

HANDLES: WeakValueDictionary[str, Handle] = WeakValueDictionary()
_NUMBERS = itertools.count()


class Handle:
    def __init__(self, script: Any) -> None:
        self.script, self.name = script, f"{type(script).__name__}-{next(_NUMBERS)}"
        HANDLES[self.name] = self

    def __deepcopy__(self, memo: object) -> Handle:
        return self  # a copy of the script is the same kernel, until it is changed and gets a new handle
