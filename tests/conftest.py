"""Settings for every test. Modules beside this file can be imported by their bare names."""

import os
import tempfile

import pytest
from hypothesis import settings

# Tests run a process to a core. NumPy and torch read these when they are first imported.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_configure(config):
    if "WARPLOOM_CACHE_DIR" not in os.environ:  # parallel workers inherit it, and so share one cache
        folder = tempfile.TemporaryDirectory(prefix="warploom-cache-")
        os.environ["WARPLOOM_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)


@pytest.fixture
def machine(request):
    """Runs the test's kernels on each simulated target, and on a real GPU. `machines.on` names other places."""
    from machines import Machine

    return Machine(request.param)


def pytest_generate_tests(metafunc):
    chosen = any("machine" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "machine" in metafunc.fixturenames and not chosen:
        from machines import GPU, MAIN_TARGETS

        metafunc.parametrize("machine", [*MAIN_TARGETS, GPU], indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
