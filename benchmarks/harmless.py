"""Why each mutant that the checker lets through is harmless. A mutant is matched by its description."""

from __future__ import annotations

import re

WAIT = r"\S+ `[^`]*(wait\(|\.read\(\))"
LOOP_EDGE = r"loop\.py\S+ `self\.(sync|fence\.proxy_async)\(\)[^`]*` from loop\.py\S+ `yield from _Loop"

# (kernel, change, lines from the innermost out), each a regular expression, and the reason.
REASONS = {
    ("", "no warp sync", WAIT): "the compiler's warp sync after a wait orders no memory: each lane has waited itself",
    ("", "no warp sync", r"ring\.py\S+ `self\.sync\(\)"): (
        "a ring's release syncs the warp for lanes that read the stage; here an awaited product is the last reader"
    ),
    ("", "no (proxy fence|sync|warp sync)", LOOP_EDGE): (
        "the pipelined loop guards memory that other tiles hold before or after it; here none do, or a barrier is near"
    ),
    ("", "no barrier wait", r"ring\.py.*`fill\(step\)` from loop\.py\S+ `yield from self\._by_copy_engine"): (
        "the pipelined loop's first waits and last release serve an enclosing loop; here is none"
    ),
    ("", "no arrival", r"ring\.py\S+ `[^`]*` from loop\.py\S+ `ring\.release\(previous\)`"): (
        "the pipelined loop's first waits and last release serve an enclosing loop; here is none"
    ),
    ("", "(no )?wgmma wait", r"loop\.py.*fp8_(portable|flatmm)\.py"): (
        "the pipelined loop waits for products in flight; here the body has waited already"
    ),
    ("", "no proxy fence", r"\S+ `(?!self\.fence)"): (
        "the compiler fences before every barrier of a kernel whose products read what threads wrote; "
        "here no product needs a write that only this fence covers"
    ),
    ("", "no sync", WAIT): (
        "the compiler syncs after each wait for tensor memory and each read of it; here another barrier is in the gap"
    ),
    ("", "no sync", "entry"): "another barrier of the whole block comes before any use of the new mbarriers",
    ("", "no fence of new barriers", "entry"): "neither the copy engine nor a peer signals this kernel's barriers",
    ("step4_tma.py", "no sync", r"\S+ `self\.sync\(\)"): "one warp's wait for a wgmma speaks for its whole warpgroup",
}


def reason_for(description: str) -> str | None:
    for (kernel, change, lines), reason in REASONS.items():
        if re.match(rf"\S*({kernel}): ({change})[^:]* at ({lines})", description):
            return reason
    return None
