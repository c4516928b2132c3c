"""Why each mutant that the checker lets through is harmless. A mutant is matched by its description."""

from __future__ import annotations

import re

WAITS = r"(mbarrier\.wait|gemm_wait|\.read\(\)|\.wait\()"

# (kernel, change, lines from the innermost out), each a regular expression, and the reason.
REASONS = {
    ("", "no warp sync", rf"\S+ `[^`]*{WAITS}"): (
        "the compiler's warp sync after a wait orders no memory: every lane has made the wait itself"
    ),
    ("", "no warp sync", r"ring\.py\S+ `self\.(sync\(\)|mbarrier\.arrive)"): (
        "a ring's release syncs the warp for lanes that read the stage, and here a product that has been awaited, "
        "or nothing, is the last to use what they read"
    ),
    ("", "no (proxy fence|sync|warp sync)", r"loop\.py\S+ `self\.(sync|fence\.proxy_async)\(\)[^`]*` from loop\.py\S+ `yield from _Loop"): (
        "the pipelined loop guards memory that other tiles hold before or after it, and here none do"
    ),
    ("", "no barrier wait", r"ring\.py.*`fill\(step\)`"): (
        "the pipelined loop's first fills wait only for an earlier trip of an enclosing loop, and here is none"
    ),
    ("", "no arrival", r"ring\.py\S+ `[^`]*` from loop\.py\S+ `ring\.release\(previous\)`"): (
        "the pipelined loop's last release serves only a later trip of an enclosing loop, and here is none"
    ),
    ("PortableFp8Gemm", "(no )?wgmma wait", r"loop\.py"): (
        "the pipelined loop waits for products in flight, and a product into registers is complete when it returns"
    ),
    ("", "no sync", "entry"): "another barrier of the whole block comes before any use of the new mbarriers",
}


def reason_for(description: str) -> str | None:
    for (kernel, change, lines), reason in REASONS.items():
        if re.match(rf"\S*({kernel}): ({change})[^:]* at ({lines})", description):
            return reason
    return None
