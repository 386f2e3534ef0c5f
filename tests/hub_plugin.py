"""Pytest plugin that points every test, and its subprocesses, at the mock Hub and an empty HF_HOME.

It is a plugin because the Hugging Face libraries read these variables when they are first imported.
"""

import os
import sys
import tempfile

import pytest
from mock_hub import WRITE_TOKEN, MockHub

assert "huggingface_hub" not in sys.modules
_HUB, _HOME = MockHub(), tempfile.TemporaryDirectory()
for _name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
    del os.environ[_name]
os.environ.update(
    HF_ENDPOINT=_HUB.url,
    HF_HOME=_HOME.name,
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    NO_PROXY="127.0.0.1",
)


def pytest_unconfigure():
    _HUB.shutdown()
    _HOME.cleanup()


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """Reset the Hub and the cache, and set a write token. Temporary files go to `hub.temporary_directory`."""
    _HUB.reset()
    _HUB.temporary_directory = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    monkeypatch.setattr(tempfile, "tempdir", str(_HUB.temporary_directory))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client's waits between retries
    return _HUB
