"""Reading tables, and deciding their conditions."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from patching_world import world_fixture  # noqa: F401

from vendor_layers.errors import PatchError
from vendor_layers.patching import load_table, plan

SAMPLE = Path(__file__).with_name("sample_table.json")
quick = settings(max_examples=80, derandomize=True, deadline=None, database=None)


def one(**fields):
    return {"lib.core.f": [{"patch_import": "vendor.fast.one", **fields}]}


def status(condition, args=None, **keywords):
    table = one(condition=condition, condition_import=["vendor.fast.is_big"])
    return plan(table, args, resolve=False, **keywords).decisions[0].status


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encoding_and_line_ends_do_not_matter(tmp_path, encoding, newline):
    path = tmp_path / "table.json"
    path.write_bytes(SAMPLE.read_text().replace("\n", newline).encode(encoding))
    assert load_table(path) == load_table(json.loads(SAMPLE.read_text()))


BAD_FILES = {
    "is empty": b" ",
    "no patches is written as": "\r\n".encode("utf-16"),
    "line 2, column 8: not valid JSON": b'{\n"a.b": ]}',
    'duplicate key "a.b"': b'{\n"a.b": [],\n"a\\u002eb": []}',
    "duplicate key a.b": b'{"a.b": [],\n"\'a.b\'": []}',
    'duplicate key "kind"': b'{"a.b": [{"kind": "wrap",\n"kind": "wrap"}]}',
    "patch 2 of a.b: patch_import is": b'{"a.b": [\n{"patch_import": "c.d"},\n{}]}',
    "nesting is deeper": b"\n" + b"[" * 100_000,
    "deeper than the limit of 8": b"[" * 9 + b"]" * 9,
    "larger than the limit": b" " * (2 << 20) + b"{}",
    "not utf-8": b'{   \n"\xff": []}',
    "a table is an object": b"9" * 10_000,
    "needs a list of patches": b'{"a.b": {}}',
    "target must be a dotted name": b'{"a": []}',
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_file_is_refused_with_the_place(tmp_path, message):
    path = tmp_path / "table.json"
    path.write_bytes(BAD_FILES[message])
    with pytest.raises(PatchError, match=f"table.json.*{message}"):
        load_table(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"conditions": []}, "Did you mean condition"),
        ({"condition": False}, "list of strings"),
        ({"kind": "around"}, "kind must be"),
        ({"create": "yes"}, "true or false"),
        ({"create": True, "kind": "wrap"}, "cannot create"),
        ({"copies": "false"}, "list of packages"),
        ({"condition_import": ["a.f", "b.f"]}, "two functions called f"),
        ({"condition": "args.a ="}, "not an expression"),
        ({"condition": "args.a is 'b'"}, "Use =="),
        ({"condition": "print(1)"}, "not declared"),
        ({"condition": "args.a.upper()"}, "may not use"),
        ({"condition": "args.__class__"}, "may not use"),
        ({"condition": "args.a[0] or 2 ** 2"}, r"may not use 'args.a\[0\]'"),
        ({"condition": "fused"}, "may not use 'fused'"),
        ({"condition": "not " * 400 + "1"}, "limit of 32"),
        ({"condition": "1 or " * 1000 + "1"}, "limit of 2000"),
    ],
)
def test_bad_patch_is_refused(fields, message):
    with pytest.raises(PatchError, match=f"patch 1 of lib.core.f: .*{message}"):
        load_table(one(**fields))


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({}, "replace"),
        ({"patch_name": "f_wrapper"}, "wrap"),
        ({"patch_import": "vendor.f_decorator"}, "wrap"),
        ({"patch_name": "f_wrapper", "kind": "replace"}, "replace"),
        ({"kind": "Wrapper"}, "wrap"),
    ],
)
def test_kind_is_guessed_unless_given(fields, kind):
    assert load_table(one(**fields)).patches[0].kind == kind


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("args.unset", "inactive"),
        ("args.unset.deeper", "inactive"),
        ("args.unset is None and args.unset == False and args.unset != 'a'", "active"),
        ("args.unset > 1 or 'a' in args.unset or args.unset > 'a'", "inactive"),
        ("args.model.heads == 4 and device in ('npu', 'xpu')", "active"),
        ("is_big(args)", "undecided"),
        ("backend == 'native'", "undecided"),
        ("is_big(args) or args.model", "active"),
        ("(is_big(args) or args.model) == 1", "undecided"),
        (["not is_big(args)", "args.unset"], "inactive"),
    ],
)
def test_conditions(condition, expected):
    assert status(condition, {"model": SimpleNamespace(heads=4)}, device="npu") == expected


def test_unset_options_are_listed_even_when_not_reached():
    assert plan(one(condition="args.a or args.typo"), SimpleNamespace(a=1)).unset == ("typo",)


def test_condition_that_fails_names_itself():
    with pytest.raises(PatchError, match=r"'args\.n > 1' failed with TypeError"):
        status("args.n > 1", {"n": "two"})


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_apply_calls_declared_functions(world, kind):
    table = one(condition="is_big(args, limit=1)", condition_import="vendor.fast.is_big")
    assert world.apply(table, kind(size=1)).plan.decisions[0].status == "inactive"
    assert world.apply(table, kind(size=2)).plan.decisions[0].status == "active"


def test_device_is_resolved_only_when_it_decides(monkeypatch):
    calls = []

    def resolve():
        calls.append("resolve")
        return SimpleNamespace(device="npu", backend=SimpleNamespace(name="ascend"))

    monkeypatch.setitem(sys.modules, "vendor_layers.resolver", SimpleNamespace(resolve=resolve))
    table = one(condition=["device == 'npu' and backend == 'ascend'", "args.on"])
    assert plan(table).decisions[0].status == "inactive"
    assert plan(table, {"on": True}, device="cpu").decisions[0].status == "inactive"
    assert not calls
    assert plan(table, {"on": True}).decisions[0].status == "active"


expressions = st.recursive(
    st.sampled_from(["args.a", "args.b", "0", "-1", "2.5", "True", "(args.a in [1, args.b])"]),
    lambda inner: (
        st.builds("(not {})".format, inner)
        | st.builds(
            "({} {} {} {} {})".format,
            *(inner, operators := st.sampled_from(["and", "or", "==", "!=", "<", ">="])),
            *(inner, operators, inner),
        )
    ),
    max_leaves=9,
)


@quick
@given(expressions, st.integers(-1, 2), st.integers(-1, 2))
def test_conditions_mean_what_python_means(text, a, b):
    args = SimpleNamespace(a=a, b=b)
    assert status(text, args) == ("active" if eval(text, {"args": args}) else "inactive")


@quick
@given(st.integers(0, SAMPLE.stat().st_size), st.integers(0, 12), st.text("\"'\\[]{},:.(\0\né1 "))
def test_damaged_file_loads_or_gives_the_place(tmp_path_factory, start, length, noise):
    text = SAMPLE.read_text()
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(text[:start] + noise + text[start + length :], encoding="utf-8")
    try:
        table = load_table(path)
    except PatchError as error:
        assert str(error).startswith(str(path))
    else:
        assert table == load_table(json.loads(path.read_bytes()))
