"""What can be said of the vLLM plug-in without vLLM. `make test-vllm` runs the rest."""

import subprocess
import sys

import pytest

import warploom as wl
from warploom import serving


def test_importing_the_plug_in_imports_none_of_vllm():
    code = "import sys; sys.modules['vllm'] = None; import warploom.serving"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("value", "on"), [("", False), ("0", False), ("1", True)])
def test_it_is_off_unless_asked_for(value, on, monkeypatch):
    monkeypatch.setenv("VLLM_USE_WARPLOOM", value)
    assert serving.is_on() == on


def test_a_misspelt_value_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("VLLM_USE_WARPLOOM", "yes")
    with pytest.raises(wl.Error, match="VLLM_USE_WARPLOOM must be 0 or 1, not 'yes'"):
        serving.is_on()
