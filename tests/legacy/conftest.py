import pytest

from ortmodule.settings import notices


@pytest.fixture(autouse=True)
def no_notice_given_yet(monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
