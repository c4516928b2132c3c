import multiprocessing
import shutil

import pytest
from handwritten import CDNA3, HOPPER, source

from warploom.codegen import toolchain
from warploom.runtime import cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """The sources that reach the compiler."""
    sources, build = [], toolchain.build
    monkeypatch.setattr(toolchain, "build", lambda text, target: sources.append(text) or build(text, target))
    return sources


def fill(target=HOPPER):
    return cache.build_cached("fill", source(target), target)


@pytest.mark.parametrize("target", [HOPPER, CDNA3], ids=str)
def test_a_hit_builds_nothing_and_loses_nothing(target, builds):
    assert fill(target) == fill(target)
    assert len(builds) == 1
    (kernel,) = cache.kernels()
    assert (kernel.name, kernel.target) == ("fill", target.name)
    assert source(target).encode() in [path.read_bytes() for path in kernel.folder.iterdir()]


def test_notices_survive():
    text = source(HOPPER, 'asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");')
    built = cache.build_cached("fill", text, HOPPER)
    assert built.notices and cache.build_cached("fill", text, HOPPER) == built


def test_another_source_or_toolchain_is_a_miss(builds, monkeypatch):
    assert fill() != cache.build_cached("fill", source(HOPPER, "*out = 1234;"), HOPPER)
    monkeypatch.setattr(toolchain, "version", lambda target: "newer")
    fill()
    assert len(builds) == 3


@pytest.mark.parametrize("file", ["kernel.cu", "kernel.cubin", "entry.json"])
def test_a_damaged_entry_is_rebuilt(file, builds):
    expected = fill()
    path = cache.kernels()[0].folder / file
    sound = path.read_bytes()
    damages = [sound[: len(sound) // 2], b"", b"[]", b"\xff" + sound[1:], sound.replace(b"e", b"z")]
    for count, damaged in enumerate(damages, start=2):
        path.write_bytes(damaged)
        assert fill() == fill() == expected
        assert len(builds) == count


def test_an_edited_count_is_not_believed():
    expected = fill()
    record = cache.kernels()[0].folder / "entry.json"
    record.write_text(record.read_text().replace('"spill_bytes": 0', '"spill_bytes": 8'))
    assert fill() == expected


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_share_one_empty_folder(builds):
    """Forked, since eight fresh interpreters would take most of a minute to import torch."""
    expected, context = toolchain.build(source(CDNA3), CDNA3), multiprocessing.get_context("fork")
    start = context.Barrier(8)

    def work():
        start.wait()
        assert fill(CDNA3) == expected

    processes = [context.Process(target=work) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    builds.clear()
    assert fill(CDNA3) == expected and not builds
    assert len(list(cache.kernels()[0].folder.iterdir())) == 4


def test_a_copied_cache_is_used_without_writing(root, tmp_path, builds, monkeypatch):
    expected = fill()
    copy = shutil.move(root, tmp_path / "elsewhere")
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(copy))
    monkeypatch.setattr(cache, "_write", None)
    assert fill() == expected and len(builds) == 1


def test_an_unwritable_cache_only_warns(root):
    root.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="WARPLOOM_CACHE_DIR"):
        assert fill().image
    assert cache.recall("key") is None and cache.kernels() == []


def test_a_name_stays_inside_the_cache(root):
    cache.build_cached("../é" + "x" * 300, source(HOPPER), HOPPER)
    (kernel,) = cache.kernels()
    assert kernel.folder.parent == root / "kernels"


def test_winners_are_remembered_until_damaged():
    assert cache.recall("matmul/128") is None
    cache.remember("matmul/128", {"block": 64})
    cache.remember("matmul/128", {"block": 128})
    assert cache.recall("matmul/128") == {"block": 128} and cache.recall("matmul/256") is None
    (path,) = cache.winners()
    path.write_text(path.read_text().replace('"block": 128', '"block": 129'))
    assert cache.recall("matmul/128") is None


def test_clearing_deletes_only_our_own_files(root):
    fill(), fill(CDNA3), cache.remember("key", {})
    theirs = [
        root / "notes.txt",
        root / "tuning" / "piano.json",
        root / "kernels" / "mine" / "kernel.cu",
        cache.kernels()[0].folder / "edited.cu",
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("keep")
    cache.clear()
    assert {path for path in root.rglob("*") if path.is_file()} == set(theirs)
    assert cache.kernels() == [] and cache.winners() == []
