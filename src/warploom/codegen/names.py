"""C++ identifiers for the names that a kernel's author chose."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl const
const_cast constexpr continue decltype default delete do double dynamic_cast else enum explicit export extern false
float for friend goto if inline int long main mutable namespace new noexcept not not_eq nullptr operator or or_eq
private protected public register reinterpret_cast return short signed sizeof static static_assert static_cast struct
switch template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
volatile wchar_t while xor xor_eq linux unix assert errno offsetof"""
_OURS = """u8 u16 u32 u64 i8 i16 i64 u32x2 u32x4 TensorMap Bits bit_cast pack unpack vector memory shared lane warp i
block_x block_y block_z cluster_rank threadIdx blockIdx blockDim gridDim warpSize printf memcpy"""
_MATH = "fmin fmax fabs fma fmod exp exp2 log log2 pow tanh erf sin cos sqrt floor rint"
RESERVED = frozenset([*_KEYWORDS.split(), *_OURS.split(), *_MATH.split(), *(f"{name}f" for name in _MATH.split())])


def identifier(name: str) -> str:
    text = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    text = text.lower() if text.isupper() else text  # capitals may be macros
    return text if text[:1].isalpha() else f"v{text}"


def comment(text: str) -> str:
    """The text as it may follow `//`: with no line break, nor a backslash that would take in the next line."""
    return "".join(ch if ch.isprintable() and ch != "\\" else " " for ch in text).rstrip()


class Names:
    def __init__(self) -> None:
        self.given: dict[Any, str] = {}
        self.visible = set(RESERVED)
        self.ever: set[str] = set()
        self.functions: set[str] = set()

    def _unique(self, name: str, taken: set[str]) -> str:
        base = candidate = identifier(name)
        number = 1
        while candidate in taken or candidate in self.functions:
            number += 1
            candidate = f"{base}_{number}"
        return candidate

    def of(self, thing: Any) -> str:
        """The name of a variable, an array or a tensor map. The first use declares it."""
        if thing not in self.given:
            self.given[thing] = self._unique(thing.name, self.visible)
            self.visible.add(self.given[thing])
            self.ever.add(self.given[thing])
        return self.given[thing]

    def function(self, name: str) -> str:
        unique = self._unique(name, self.ever | RESERVED)
        self.functions.add(unique)
        return unique

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = set(self.visible)
        yield
        self.visible = outer
