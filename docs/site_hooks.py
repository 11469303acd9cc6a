"""MkDocs hooks that add pages: the READMEs, the changelog, the API and each linked source file.

A warning fails the build.
"""

from __future__ import annotations

import ast
import logging
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parent.parent
ROOT_PAGES = {
    "README.md": "index.md",
    "README.zh-CN.md": "zh-CN.md",
    "CHANGELOG.md": "changelog.md",
}
BACKENDS = sorted(path.parent.name for path in ROOT.glob("backends/*/__init__.py"))
# The modules that docs/compatibility.md calls public, under the page that shows them.
REFERENCE = {
    "vendor_layers": [""],
    **{name: [f".{name}"] for name in ("mpu", "ops", "lora", "offload", "checkpoint")},
    **{name: [f".{name}"] for name in ("patching", "errors")},
    "testing": [".testing", ".testing.emulator"],
    **{name: [f".{name}"] for name in ("backend", "comm", "tensors", "toolkit")},
    "backends": [f".backends.{name}" for name in ("table", *BACKENDS)],
}
LINK = re.compile(r"(?<=\]\()(?!https?:|#)([^)#\s]+)")
log = logging.getLogger("mkdocs.hooks")


def public_names(module: str) -> dict[str, str]:
    """Each public name of `module`, with a dotted path that leads to it."""
    base = ROOT / module.replace(".", "/").replace("vendor_layers/backends", "backends")
    file = base / "__init__.py" if base.is_dir() else base.with_suffix(".py")
    body = ast.parse(file.read_bytes()).body
    names = [node.name for node in body if isinstance(node, ast.ClassDef)]
    for node in body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            names = ast.literal_eval(node.value)
    found = {name: f"{module}.{name}" for name in names}
    for path in base.rglob("*.py") if module == "vendor_layers.ops" else ():
        for name in re.findall(r"^@\w+\.entry\ndef (\w+)", path.read_text("utf-8"), re.MULTILINE):
            found[name] = ".".join([module, *path.relative_to(base).with_suffix("").parts, name])
    return dict(sorted(found.items()))


def undocumented(name: str, thing: Any, methods: bool) -> Iterator[str]:
    """A method may rely on the one that it overrides, and a layer's `forward` on its class."""
    if not thing.has_docstring:
        yield name
    for key, member in thing.members.items() if thing.is_class and methods else ():
        if key.startswith("_") or key in ("forward", "extra_repr") or not member.is_function:
            continue
        owners = [thing, *thing.mro()]
        if not any(key in o.members and o.members[key].has_docstring for o in owners):
            yield f"{name}.{key}"


def reference_page(suffixes: list[str], handler: Any) -> str:
    parts, options = [], handler.get_options({})
    several = len(suffixes) > 1
    for module in (f"vendor_layers{suffix}" for suffix in suffixes):
        summary = handler.collect(module, options).docstring
        parts += [f"{'#' * (1 + several)} `{module}`", summary.value if summary else ""]
        for name, path in public_names(module).items():
            thing = handler.collect(path, options)
            # A backend's methods are shown once, on the contract's page.
            methods = module.rpartition(".")[2] not in BACKENDS and path != "vendor_layers.Backend"
            for missing in undocumented(f"{module}.{name}", thing, methods):
                log.warning("%s is public, and has no docstring. Write one.", missing)
            inherited = ["__init__"] if thing.is_class and "__init__" not in thing.members else []
            parts.append(
                f"::: {path}\n    options:\n      heading_level: {2 + several}\n"
                f"      inherited_members: {inherited}"
                + ("" if methods else "\n      members: false")
            )
    return "\n\n".join(parts)


def source_page(path: Path) -> str:
    title = f"# `{path.relative_to(ROOT).as_posix()}`\n\n"
    if path.is_dir():
        inside = [p for p in sorted(path.iterdir()) if p.suffix in (".py", ".toml")]
        return title + "".join(f"#{source_page(p)}\n" for p in inside)
    return f"{title}````{path.suffix[1:] or 'text'}\n{path.read_text('utf-8')}\n````\n"


def on_config(config: MkDocsConfig) -> None:
    config.nav.append({"API reference": [{name: f"api/{name}.md"} for name in REFERENCE]})


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Links are written for a checkout. Those that leave docs/ get a page to lead to."""
    sources: dict[str, Path] = {}

    def uri_of(path: str) -> str:
        if path in ROOT_PAGES or path.startswith("docs/"):
            return ROOT_PAGES.get(path, path.removeprefix("docs/"))
        uri = f"source/{path.removeprefix('.')}.md"
        if (ROOT / path).exists():  # or else MkDocs reports the link
            sources[uri] = ROOT / path
        return uri

    def relinked(page: str) -> str:
        def target(match: re.Match[str]) -> str:
            path = posixpath.normpath(posixpath.join(posixpath.dirname(page), match[1]))
            return posixpath.relpath(uri_of(path), posixpath.dirname(uri_of(page)) or ".")

        return LINK.sub(target, (ROOT / page).read_text("utf-8"))

    for file in files.documentation_pages():
        file.content_string = relinked(f"docs/{file.src_uri}")
    for name, uri in ROOT_PAGES.items():
        files.append(File.generated(config, uri, content=relinked(name)))
    for uri, path in sources.items():
        text = f"---\nsearch:\n  exclude: true\n---\n\n{source_page(path)}"
        files.append(File.generated(config, uri, content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    handler = config.plugins["mkdocstrings"].get_handler("python")
    for name, suffixes in REFERENCE.items():
        title = f"# `{name}`\n\n" if len(suffixes) > 1 else ""
        text = title + reference_page(suffixes, handler)
        files.append(File.generated(config, f"api/{name}.md", content=text))
    return files
