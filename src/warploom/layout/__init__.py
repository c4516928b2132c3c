"""Where the elements of a tile live: in which thread's register, or at which shared address."""

from warploom.layout.register import RegisterLayout, column_local, column_spatial, local, replicated, spatial
from warploom.layout.shared import SharedLayout, row_major, strided, swizzled

__all__ = [
    "RegisterLayout",
    "SharedLayout",
    "column_local",
    "column_spatial",
    "local",
    "replicated",
    "row_major",
    "spatial",
    "strided",
    "swizzled",
]
