"""Targets that are imported after the table is applied."""

import importlib
import sys
from importlib.machinery import SourceFileLoader

import pytest
from patching_world import table, world_fixture  # noqa: F401

from vendor_layers import patching
from vendor_layers.errors import PatchError


def statuses():
    return [row["status"] for row in patching.applied()]


def test_target_is_patched_when_it_is_imported(world):
    handle = world.apply(table(f="one"))
    assert not {"lib", "vendor"} & sys.modules.keys()
    row = {"target": "lib.core.f", "patch_import": "vendor.fast.one", "kind": "replace"}
    assert patching.applied() == [{**row, "status": "pending"}]
    app, core = world.load("app"), world.load("lib.core")
    assert (app.f(), statuses()) == ("one", ["applied"])
    assert type(core.__loader__) is type(core.__spec__.loader) is SourceFileLoader
    handle.undo()
    assert app.f() == core.f() == "f"


def test_library_that_is_not_installed_stays_pending(world):
    core = world.load("lib.core")
    world.apply({**table(f="one"), "not_installed.f": [{"patch_import": "nor_this.f"}]})
    assert (core.f(), statuses()) == ("one", ["applied", "pending"])


def test_undone_before_import_patches_nothing(world):
    world.apply(table(f="one")).undo()
    assert world.load("app").f() == "f"


@pytest.mark.parametrize("bad", ["other.gone", "other.gone.f"])
def test_missing_target_fails_the_import_and_undoes_its_handle_alone(world, bad):
    world.write({"other/__init__.py": "__version__ = '9'\ndef f(): return 'other'"})
    core = world.load("lib.core")
    patch = [{"patch_import": "vendor.fast.one"}]
    world.apply({**table(g="two"), "other.f": [{"patch_import": "vendor.fast.a_wrapper"}]})
    world.apply({"lib.core.f": patch, "other.f": patch, bad: patch})
    with pytest.raises(PatchError, match=f"{bad} does not exist in other 9.*undone"):
        world.load("other")
    assert (core.f(), core.g(), world.load("other").f()) == ("f", "two", "a(other)")


@pytest.mark.parametrize("first", ["lib.core", "lib.model", "vendor.sub"])
@pytest.mark.parametrize("package", ["", "from . import core, model"])
def test_patch_may_import_its_target_in_any_import_order(world, first, package):
    source = """
        import lib.core
        from lib.model import NAME
        class Row(lib.core.Row):
            def forward(self): return NAME + super().forward()
    """
    model = "from .core import Row\nNAME = 'sub '"
    world.write({"lib/__init__.py": package, "lib/model.py": model, "vendor/sub.py": source})
    handle = world.apply({"lib.core.Row": [{"patch_import": "vendor.sub.Row"}]})
    world.load(first)
    assert sys.modules["lib"].model.Row().forward() == "sub forward"
    handle.undo()
    assert sys.modules["lib"].model.Row().forward() == "forward"


def test_target_imported_by_another_patch_is_patched(world):
    world.write(
        {"vendor/eager.py": "import lib.core\ndef f(): return 'eager'", "other.py": "f = 1"}
    )
    world.load("other")
    world.apply({**table(f="one"), "other.f": [{"patch_import": "vendor.eager.f"}]})
    assert sys.modules["lib.core"].f() == "one"


def test_reloaded_module_is_patched_again(world):
    core = world.load("lib.core")
    with world.apply(table(f="a_wrapper", Row__forward="a_wrapper")):
        importlib.reload(core)
        assert (core.f(), core.Row().forward()) == ("a(f)", "a(forward)")
    assert core.f() == "f"


def test_submodule_hidden_by_a_class_of_its_name(world):
    thing = "class Thing:\n    def run(self): return 'run'"
    world.write({"lib/__init__.py": "from .Thing import Thing", "lib/Thing.py": thing})
    world.apply({"lib.Thing.run": [{"patch_import": "vendor.fast.one"}]})
    assert world.load("lib").Thing().run() == "one"


def test_applying_from_a_wrapper_is_refused(world):
    world.load("lib.core")
    with pytest.raises(PatchError, match="from inside a wrapper"):
        world.apply(
            {"lib.core.f": [{"patch_import": lambda f: patching.apply({}), "kind": "wrap"}]}
        )
