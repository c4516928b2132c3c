"""The disk cache of binaries and tuning winners.

    kernels/NAME-TARGET-DIGEST/    kernel.cu, kernel.cubin, entry.json (AMD: kernel.hip, kernel.hsaco, kernel.s)
    tuning/DIGEST.json

There are no locks. Each file appears whole, by a rename, and the JSON record, written last, holds a checksum of itself
and of the files beside it. Whatever fails that check is a miss. Nothing records a path, so the folder may be copied.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warploom.codegen import toolchain
from warploom.codegen.toolchain import Binary
from warploom.targets import Target

_RECORD = "entry.json"
_LISTING = "kernel.s"
_SOURCE_AND_IMAGE = {"nvidia": ("kernel.cu", "kernel.cubin"), "amd": ("kernel.hip", "kernel.hsaco")}

# Only names of these forms are ever deleted: the folder is the user's choice, and may hold other things.
_UNFINISHED = r"(\.[0-9a-f]{32}\.tmp)?"
_KERNEL_FOLDER = re.compile(r"(?P<name>\w*)-(?P<target>\w+)-[0-9a-f]{32}")
_KERNEL_FILE = re.compile(r"(entry\.json|kernel\.(cu|cubin|hip|hsaco|s))" + _UNFINISHED)
_WINNER_FILE = re.compile(r"[0-9a-f]{32}\.json" + _UNFINISHED)


@dataclass(frozen=True)
class CachedKernel:
    name: str
    target: str
    folder: Path


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "warploom")
    return Path(os.environ.get("WARPLOOM_CACHE_DIR") or default).expanduser()


def build_cached(name: str, source: str, target: Target) -> Binary:
    """The binary of a source, built only if the cache has no sound copy. `name` labels its folder."""
    label = re.sub(r"\W", "_", name, flags=re.ASCII)[:64]
    digest = _digest(source.encode(), toolchain.version(target).encode())
    record = root() / "kernels" / f"{label}-{target.name}-{digest}" / _RECORD
    source_file, image_file = _SOURCE_AND_IMAGE[target.vendor]

    if entry := _read(record):
        facts, files = entry
        listing = files.get(_LISTING, b"").decode()
        return Binary(files[image_file], facts["registers"], facts["spill_bytes"], tuple(facts["notices"]), listing)

    binary = toolchain.build(source, target)
    files = {source_file: source.encode(), image_file: binary.image}
    if binary.listing:
        files[_LISTING] = binary.listing.encode()
    facts = {"registers": binary.registers, "spill_bytes": binary.spill_bytes, "notices": binary.notices}
    _write(record, facts | {"toolchain": toolchain.version(target)}, files)
    return binary


def recall(key: str) -> dict[str, Any] | None:
    """What `remember` last stored under the key, as JSON gives it back: tuples are lists."""
    entry = _read(_winner_path(key))
    return entry[0]["value"] if entry else None


def remember(key: str, value: dict[str, Any]) -> None:
    _write(_winner_path(key), {"key": key, "value": value}, {})


def kernels() -> list[CachedKernel]:
    return [
        CachedKernel(match["name"], match["target"], folder)
        for folder in sorted(root().glob("kernels/*"))
        if (match := _KERNEL_FOLDER.fullmatch(folder.name)) and not folder.is_symlink() and _own_files(folder)
    ]


def winners() -> list[Path]:
    return [path for path in sorted(root().glob("tuning/*")) if _WINNER_FILE.fullmatch(path.name)]


def clear() -> None:
    """Deletes the cache's own files, and the folders that this empties."""
    folders = [kernel.folder for kernel in kernels()]
    for path in itertools.chain(*map(_own_files, folders), winners()):
        path.unlink(missing_ok=True)
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _KERNEL_FILE.fullmatch(path.name)]


def _winner_path(key: str) -> Path:
    return root() / "tuning" / f"{_digest(key.encode())}.json"


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:32]


def _checksum(facts: dict[str, Any], files: dict[str, bytes]) -> str:
    return _digest(json.dumps([facts, list(files)]).encode(), *files.values())


def _read(record: Path) -> tuple[dict[str, Any], dict[str, bytes]] | None:
    """A record's facts and the files beside it, unless any of them is missing or damaged."""
    try:
        stored = json.loads(record.read_bytes())
        files = {name: record.with_name(name).read_bytes() for name in stored["files"]}
        return (stored["facts"], files) if stored["checksum"] == _checksum(stored["facts"], files) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(record: Path, facts: dict[str, Any], files: dict[str, bytes]) -> None:
    text = json.dumps({"facts": facts, "files": list(files), "checksum": _checksum(facts, files)}, indent=2)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        for name, content in (files | {record.name: text.encode()}).items():
            unfinished = record.with_name(f"{name}.{uuid.uuid4().hex}.tmp")
            unfinished.write_bytes(content)
            unfinished.replace(record.with_name(name))
    except OSError as error:
        message = f"cannot write to the cache in {root()} ({error.strerror}); WARPLOOM_CACHE_DIR moves it"
        warnings.warn(message, stacklevel=1)
