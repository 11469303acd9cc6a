"""Applying and undoing, with the target already imported."""

import functools
import itertools
import sys
import types

import pytest
from patching_world import table, world_fixture  # noqa: F401

from vendor_layers import patching
from vendor_layers.errors import PatchError


@pytest.fixture
def core(world):
    return world.load("lib.core")


def test_last_replacement_wins_and_wrappers_stack_on_it(world, core):
    original = core.f
    with world.apply(table(f="a_wrapper one two b_decorator")):
        assert core.f() == "b(a(two))"
    assert core.f is original


def test_applying_twice_wraps_once_and_lasts_until_both_are_undone(world, core):
    first = world.apply(table(f="a_wrapper"))
    wrapped = core.f
    second = world.apply(table(f="a_wrapper"))
    assert len(patching.applied()) == 1
    second.undo()
    second.undo()
    assert core.f is wrapped
    assert world.load("vendor.fast").calls == ["a"]
    first.undo()
    assert core.f() == "f"


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_handles_are_undone_in_any_order(world, core, order):
    original = core.f
    user = world.load("lib.user")
    handles = [world.apply(table(f=name)) for name in ("a_wrapper", "one", "b_decorator")]
    app = world.load("app")
    left = {0, 1, 2}
    for index in order:
        handles[index].undo()
        left.remove(index)
        expected = "one" if 1 in left else "f"
        expected = f"a({expected})" if 0 in left else expected
        expected = f"b({expected})" if 2 in left else expected
        assert core.f() == user.alias() == app.f() == expected
    assert core.f is user.f is app.f is original


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            table(Row__forwrd="one"),
            r"lib\.core\.Row\.forwrd does not exist in lib 1\.2\.3.*forward",
        ),
        (table(Gone__forward="one"), "has no 'Gone'"),
        ({"lib.gone.f": [{"patch_import": "vendor.fast.one"}]}, "has no 'gone'"),
        (table(g="absent"), r"vendor\.fast\.absent does not exist"),
        ({"lib.core.g": [{"patch_import": "no_vendor.g"}]}, "No module named 'no_vendor'"),
        (table(g="broken_wrapper"), "ValueError: no"),
        (table(g="forgetful_wrapper"), "returned None"),
        ({"lib.core.g": [{"patch_import": "vendor.fast.EIGHT", "kind": "wrap"}]}, "not callable"),
        ({"builtins.int.bit_length": [{"patch_import": "vendor.fast.one"}]}, "immutable"),
    ],
)
def test_one_failure_applies_nothing_from_any_table(world, core, bad, message):
    before = dict(vars(core)), dict(vars(core.Row))
    with pytest.raises(PatchError, match=message + ".*Nothing was applied"):
        world.apply([table(f="one", Row__forward="two"), bad])
    assert (vars(core), dict(vars(core.Row))) == before
    assert patching.applied() == []


def test_members_stay_what_they_are(world, core):
    before = dict(vars(core.Row))
    names = ("Row__forward", "Row__static", "Row__make", "Row__size", "Row__cached")
    with world.apply(table(**dict.fromkeys(names, "echo"))):
        row = core.Row()
        assert (row.static(), row.make()) == ((), (core.Row,))
        assert row.forward() == row.size == row.cached == vars(row)["cached"] == (row,)
        row.size = 3
        assert row.stored == 3
    with world.apply(table(**dict.fromkeys(names, "a_wrapper"))):
        row = core.Row()
        assert (row.static(), row.make(), row.size) == ("a(static)", "a(Row)", "a(size)")
        assert (row.forward(), row.cached) == ("a(forward)", "a(cached)")
    assert dict(vars(core.Row)) == before


def test_borrowed_class_method_receives_the_target_class(world, core):
    world.apply(table(Row__make="Row.make"))
    assert core.Row.make() == "vendor lib.core"


def test_callable_object_receives_self_like_the_method_it_replaces(world, core):
    world.apply({"lib.core.Row.forward": [{"patch_import": functools.partial(lambda *a: a, 1)}]})
    assert core.row.forward() == (1, core.row)


def test_inherited_method_is_deleted_on_undo(world, core):
    with world.apply(table(Row__run="b_decorator", Base__run="a_wrapper")):
        assert (core.Base().run(), core.Row().run()) == ("a(run)", "b(a(run))")
    assert "run" not in vars(core.Row)


def test_method_of_an_instance(world, core):
    with world.apply(table(row__forward="a_wrapper")):
        world.apply(table(f="one"))
        assert (core.row.forward(), core.Row().forward()) == ("a(forward)", "forward")
    assert vars(core.row) == {}


def test_method_lands_on_the_class_that_replaces_its_own(world, core):
    world.apply(table(Row__forward="a_wrapper"))
    with world.apply(table(Row="Row")):
        assert core.Row().forward() == "a(vendor forward)"
    assert core.Row().forward() == "a(forward)"
    assert world.load("vendor.fast").Row().forward() == "vendor forward"


def test_two_targets_can_swap(world, core):
    f, g = core.f, core.g
    swap = {
        "lib.core.f": [{"patch_import": "lib.core.g"}],
        "lib.core.g": [{"patch_import": "lib.core.f"}],
    }
    with world.apply(swap):
        assert (core.f, core.g) == (g, f)
    assert (core.f, core.g) == (f, g)


def test_created_attribute_comes_and_goes_under_a_wrapper(world, core):
    creator = world.apply({"lib.core.new": [{"patch_import": "vendor.fast.one", "create": True}]})
    world.apply(table(new="a_wrapper"))
    assert core.new() == "a(one)"
    creator.undo()
    assert not hasattr(core, "new")
    assert [row["status"] for row in patching.applied()] == ["pending"]


def test_function_of_a_c_module(world):
    import cmath

    original = cmath.phase
    with world.apply({"cmath.phase": [{"patch_import": "vendor.fast.a_wrapper"}]}):
        assert cmath.phase(1) == "a(0.0)"
    assert cmath.phase is original


def test_plain_values_are_not_chased(world, core):
    user = world.load("lib.user")
    with world.apply(table(LIMIT="EIGHT", OPTIONAL="one")):
        assert (core.LIMIT, user.SEVEN, user.NOTHING) == (8, 7, None)
        app = world.load("app")
        world.apply(table(g="two"))
        assert app.OPTIONAL() == "one"
    assert (core.LIMIT, core.OPTIONAL, app.OPTIONAL) == (7, None, None)


@pytest.mark.parametrize(
    ("copies", "expected"), [(True, ("one", "one")), (["lib"], ("one", "f")), (False, ("f", "f"))]
)
def test_copies_limits_the_reach(world, core, copies, expected):
    user, app = world.load("lib.user"), world.load("app")
    world.write({"late.py": "from lib.core import f"})
    with world.apply({"lib.core.f": [{"patch_import": "vendor.fast.one", "copies": copies}]}):
        late = world.load("late")
        world.apply(table(g="two"))
        assert (user.alias(), app.f()) == expected
        assert late.f() == "one"
    assert late.f is user.alias is app.f is core.f


def test_patch_module_keeps_the_original(world, core):
    source = """
        import functools
        from lib.core import f as original
        @functools.wraps(original)
        def f(): return original() + "!"
    """
    world.write({"vendor/keeps.py": source})
    user = world.load("lib.user")
    world.apply(table(f="a_wrapper"))
    world.apply({"lib.user.f": [{"patch_import": "vendor.keeps.f"}]})
    assert core.f() == user.f() == "a(f!)"


def test_undo_spares_names_that_mean_the_patch(world, core):
    world.write(
        {
            "early.py": "import vendor.fast\nf = vendor.fast.one",
            "direct.py": "from vendor.fast import one as f",
            "both.py": "from lib.core import g as first, f as second",
        }
    )
    early = world.load("early")
    with world.apply(table(f="one", g="one")):
        direct, both = world.load("direct"), world.load("both")
    assert early.f() == direct.f() == world.load("vendor.fast").one() == "one"
    assert (both.first(), both.second()) == ("g", "f")


def test_undo_spares_what_a_wrapper_returned_from_elsewhere(world, core):
    fast = world.load("vendor.fast")
    with world.apply({"lib.core.f": [{"patch_import": lambda f: fast.two, "kind": "wrap"}]}):
        assert core.f() == "two"
    assert (core.f(), fast.two()) == ("f", "two")


def test_undo_spares_a_copy_that_was_reassigned(world, core):
    app = world.load("app")
    with world.apply(table(f="one")):
        app.f = core.g
    assert app.f is core.g


def test_two_names_for_one_function_are_wrapped_once(world, core):
    user = world.load("lib.user")
    world.apply({**table(f="a_wrapper"), "lib.user.f": [{"patch_import": "vendor.fast.a_wrapper"}]})
    assert core.f() == user.f() == "a(f)"


def test_scanning_wakes_no_lazy_module(world, core, monkeypatch):
    woken = []

    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            woken.append(name)
            return super().__getattribute__(name)

    monkeypatch.setitem(sys.modules, "lazy", Lazy("lazy"))
    monkeypatch.setitem(sys.modules, "blocked", None)
    with world.apply(table(f="one")):
        assert core.f() == "one"
    assert woken == []


def test_lazy_name_can_be_a_target(world, core):
    source = """
        import lib.core
        def __getattr__(name):
            if name != "g": raise AttributeError(name)
            return lib.core.g
    """
    world.write({"lazy.py": source})
    lazy, original = world.load("lazy"), core.g
    with world.apply({"lazy.g": [{"patch_import": "vendor.fast.a_wrapper"}]}):
        assert lazy.g() == core.g() == "a(g)"
    assert lazy.g is core.g is original
