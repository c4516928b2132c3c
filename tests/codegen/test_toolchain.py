import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from handwritten import CDNA3, HOPPER, source

from warploom.codegen import clang, nvrtc, toolchain
from warploom.errors import CompileError, ToolchainError
from warploom.targets import TARGETS

both_vendors = pytest.mark.parametrize("target", [HOPPER, CDNA3], ids=str)


@pytest.mark.parametrize("target", TARGETS.values(), ids=str)
def test_every_target_builds_machine_code(target):
    binary = toolchain.build(source(target), target)
    machine, store = {"nvidia": (190, "STG"), "amd": (224, "global_store_dword")}[target.vendor]
    assert binary.image[:4] == b"\x7fELF" and binary.image[18] == machine
    assert 0 < binary.registers < 32
    assert (binary.spill_bytes, binary.notices) == (0, ())
    assert store in toolchain.disassemble(binary, target)


@both_vendors
def test_builds_on_several_threads_give_the_same_binary(target):
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda _: toolchain.build(source(target), target), range(3)))) == 1


@both_vendors
def test_an_array_in_local_memory_counts_as_a_spill(target):
    body = "int a[512]; for (int i = 0; i < value; ++i) a[out[i]] = i; out[THREAD] = a[out[THREAD]];"
    assert toolchain.build(source(target, body), target).spill_bytes >= 512 * 4


def test_an_ignored_setmaxnreg_is_noticed():
    body = 'asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); out[THREAD] = value;'
    (notice,) = toolchain.build(source(HOPPER, body), HOPPER).notices
    assert notice.startswith("(C75") and "setmaxnreg" in notice


@both_vendors
@pytest.mark.parametrize("body", ["out[0] = nonsense;", 'asm volatile("nonsense;");'])
def test_rejected_source_shows_the_log(target, body):
    with pytest.raises(CompileError, match="nonsense"):
        toolchain.build(source(target, body), target)


def test_versions_tell_targets_apart_and_hold_no_path():
    versions = {toolchain.version(target) for target in TARGETS.values()}
    assert len(versions) == len(TARGETS)
    assert not any("/" in version for version in versions)


@pytest.mark.parametrize(
    ("target", "module", "extra"), [(HOPPER, "cuda.bindings", "nvidia"), (CDNA3, "ziglang", "amd")]
)
def test_a_missing_toolchain_names_its_extra(target, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    nvrtc._library.cache_clear()
    clang._tools.cache_clear()
    with pytest.raises(ToolchainError, match=rf"\[{extra}\]"):
        toolchain.build(source(target), target)


def test_another_clang_may_be_named(tmp_path, monkeypatch):
    expected = toolchain.build(source(CDNA3), CDNA3)
    zig = Path(pytest.importorskip("ziglang").__file__).with_name("zig")
    scripts = {
        "clang": f'[ "$1" = -print-prog-name=ld.lld ] && echo "{tmp_path}/ld.lld" || exec "{zig}" clang "$@"',
        "ld.lld": f'touch "{tmp_path}/linked"; exec "{zig}" ld.lld "$@"',
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("WARPLOOM_CLANG", str(tmp_path / "clang"))
    assert toolchain.build(source(CDNA3), CDNA3) == expected
    assert (tmp_path / "linked").exists()

    monkeypatch.setenv("WARPLOOM_CLANG", str(tmp_path / "absent"))
    with pytest.raises(ToolchainError, match=r"absent.*WARPLOOM_CLANG"):
        toolchain.build(source(CDNA3), CDNA3)
