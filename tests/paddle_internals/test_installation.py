"""What `paddle_internals.installation` reads from Paddle's files."""

import importlib.util
from unittest import mock

import pytest

from vendor_layers.paddle_internals.devices import present_devices
from vendor_layers.paddle_internals.installation import has_only_the_cpu


def test_installation_agrees_with_paddle():
    assert has_only_the_cpu() and present_devices() == {"cpu": 1}


@pytest.mark.parametrize(
    ("folders", "cuda", "plugins", "expected"),
    [
        (["paddlepaddle-3.dist-info"], "False", None, True),
        (["paddlepaddle-3.dist-info"], "12.6", None, False),
        (["paddlepaddle-3.dist-info", "paddlepaddle_dcu-3.dist-info"], "False", None, False),
        (["paddlepaddle-3.dist-info", "paddle_custom_device"], "False", None, False),
        (["paddlepaddle-3.dist-info", "paddle_custom_device"], "False", "", True),
        (["paddlepaddle-3.dist-info"], "False", "/plug-ins", False),
        ([], "False", None, False),
    ],
)
def test_installation_tells_only_what_is_sure(
    tmp_path, monkeypatch, folders, cuda, plugins, expected
):
    for folder in (*folders, "paddle/version"):
        (tmp_path / folder).mkdir(parents=True)
    build = f"cuda_version = {cuda!r}\nxpu_xre_version = 'False'"
    (tmp_path / "paddle/version/__init__.py").write_text(build)
    monkeypatch.delenv("CUSTOM_DEVICE_ROOT", raising=False)
    if plugins is not None:
        monkeypatch.setenv("CUSTOM_DEVICE_ROOT", plugins)
    spec = mock.Mock(origin=tmp_path / "paddle/__init__.py")
    with mock.patch.object(importlib.util, "find_spec", return_value=spec):
        assert has_only_the_cpu() == expected
