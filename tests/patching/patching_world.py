"""Throwaway packages for the patching tests: `lib` is patched with what `vendor` defines."""

import importlib
import linecache
import sys
import textwrap

import pytest

from vendor_layers import patching
from vendor_layers.patching import engine

FILES = {
    "lib/__init__.py": "__version__ = '1.2.3'",
    "lib/core.py": """
        import functools
        LIMIT = 7
        OPTIONAL = None
        def f(): return "f"
        def g(): return "g"
        class Base:
            def run(self): return "run"
        class Row(Base):
            def forward(self): return "forward"
            @staticmethod
            def static(): return "static"
            @classmethod
            def make(cls): return cls.__name__
            @property
            def size(self): return "size"
            @size.setter
            def size(self, value): self.stored = value
            @functools.cached_property
            def cached(self): return "cached"
        row = Row()
    """,
    "lib/user.py": "from .core import f, f as alias\nSEVEN = 7\nNOTHING = None",
    "app.py": "from lib.core import f, OPTIONAL",
    "vendor/__init__.py": "",
    "vendor/fast.py": """
        calls = []
        EIGHT = 8
        def one(*args): return "one"
        def two(*args): return "two"
        def echo(*args): return args
        def tag(name):
            def wrapper(inner):
                calls.append(name)
                return lambda *args: f"{name}({inner(*args)})"
            return wrapper
        a_wrapper, b_decorator = tag("a"), tag("b")
        def broken_wrapper(inner): raise ValueError("no")
        def forgetful_wrapper(inner): pass
        def is_big(args, limit=4): return args.size > limit
        class Row:
            def forward(self): return "vendor forward"
            @classmethod
            def make(cls): return f"vendor {cls.__module__}"
    """,
}


def table(**targets):
    """`table(f="one")` replaces lib.core.f with vendor.fast.one. `Row__size` means Row.size."""
    return {
        f"lib.core.{target.replace('__', '.')}": [
            {"patch_import": f"vendor.fast.{name}"} for name in names.split()
        ]
        for target, names in targets.items()
    }


class World:
    def __init__(self, root):
        self.root = root
        self.handles = []

    def write(self, files):
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    def load(self, name):
        return importlib.import_module(name)

    def apply(self, *args, **keywords):
        self.handles.append(patching.apply(*args, **keywords))
        return self.handles[-1]


@pytest.fixture(name="world")
def world_fixture(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # An earlier test's initialize_model_parallel leaves its patches in the process's own engine.
    monkeypatch.setattr(engine, "_ENGINE", engine._Engine())
    finders = list(sys.meta_path)
    world = World(tmp_path)
    world.write(FILES)
    yield world
    for handle in world.handles:
        handle.undo()
    ours = {path.stem for path in tmp_path.iterdir()}
    for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
        del sys.modules[name]
    linecache.clearcache()
    assert patching.applied() == []
    assert sys.meta_path == finders
