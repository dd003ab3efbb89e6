import logging

import pytest

from disagg.service.router import fleet
from disagg.service.router.text import Language
from tests.service.fakes import Stage, save_language


@pytest.fixture(scope="session")
def language(tmp_path_factory):
    return Language(save_language(tmp_path_factory.mktemp("language")))


@pytest.fixture
def stage(language, monkeypatch):
    monkeypatch.setattr(fleet, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(fleet, "_RESOLVE_SECONDS", 0.02)
    with Stage(language) as stage:
        yield stage


@pytest.fixture
def logged(caplog):
    """Gives the fields of each event of that name so far."""
    caplog.set_level(logging.INFO, "disagg")
    return lambda name: [record.fields for record in caplog.records if record.msg == name]
