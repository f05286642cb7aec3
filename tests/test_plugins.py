import sys

import pytest

from upsnet import plugins
from upsnet.errors import InputError


@pytest.fixture
def plugin(tmp_path):
    """A module that counts its imports in a file."""
    (tmp_path / "counting_plugin.py").write_text("with open(__file__ + '.count', 'a') as f:\n    f.write('x')\n")
    yield tmp_path / "counting_plugin.py"
    sys.modules.pop("counting_plugin", None)
    plugins._installed.cache_clear()


@pytest.mark.parametrize("way", ["file", "module", "entry point"])
def test_a_plugin_is_imported_once(plugin, monkeypatch, way):
    if way != "file":
        monkeypatch.syspath_prepend(plugin.parent)
    if way == "entry point":
        (info := plugin.with_name("counting-1.dist-info")).mkdir()
        (info / "METADATA").write_text("Name: counting\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[upsnet.plugins]\ncounting = counting_plugin\n")
        plugins._installed.cache_clear()
    else:
        monkeypatch.setenv("UPSNET_PLUGINS", f"json, {plugin if way == 'file' else plugin.stem},")
    plugins.load_plugins()
    plugins.load_plugins()
    assert plugin.with_suffix(".py.count").read_text() == "x"


@pytest.mark.parametrize("name", ["no_such_module", "no_such.module", "nowhere/plugin.py", "a b", ".", "here/sys.py"])
def test_a_bad_name_is_refused(monkeypatch, name):
    monkeypatch.setenv("UPSNET_PLUGINS", name)
    with pytest.raises(InputError, match="UPSNET_PLUGINS names"):
        plugins.load_plugins()


def test_a_plugin_that_fails_does_so_each_time_with_its_own_error(plugin, monkeypatch):
    plugin.write_text("import a_missing_dependency")
    monkeypatch.setenv("UPSNET_PLUGINS", str(plugin))
    for _ in range(2):
        with pytest.raises(ModuleNotFoundError, match="a_missing_dependency"):
            plugins.load_plugins()
