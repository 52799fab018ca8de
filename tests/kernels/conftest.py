import pytest

from ortmodule_kernels import cache, toolchain


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache, and a toolchain that has built and said nothing yet. Gives the folder of the entries."""
    monkeypatch.setattr(cache, "_chosen_dir", tmp_path / "cache")
    monkeypatch.setattr(toolchain, "_state", toolchain._State())
    return tmp_path / "cache" / "kernels"
