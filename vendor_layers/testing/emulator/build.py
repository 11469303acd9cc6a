"""Compiles the plug-in against the installed Paddle, once for each build of Paddle."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vendor_layers.core import settings
from vendor_layers.errors import BackendError

EMULATOR = Path(__file__).parent
_SOURCES = EMULATOR / "plugin"
LIBRARY = "libvendor_layers_emulator.so"
_FLAGS = ("-std=c++17", "-fPIC", "-pthread", "-w")
# Optimising the rest would double the build time, and gain little.
_OPTIMISED = ("arithmetic.cc", "collectives.cc", "memory.cc", "staging.cc", "streams.cc")
_STEP_TIMEOUT_SECONDS = 600
_PARALLEL_STEPS = 4
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OWNER_WRITES = 0o755  # whatever the umask, no other user may replace code that we load


def plugin_folder() -> Path:
    """The folder that holds the compiled plug-in and no other library. Damage is repaired."""
    if sys.platform != "linux":
        raise BackendError("The device emulator needs Linux. Run it in a Linux container.")
    paddle = _paddle_folder()
    folder = settings.cache_folder() / "emulator" / _cache_key(paddle)
    try:
        if not _is_intact(folder / LIBRARY):
            _install(paddle, folder)
        for stray in set(folder.glob("*.so")) - {folder / LIBRARY}:  # Paddle would load it
            _remove(stray)
    except OSError as error:
        raise BackendError(
            f"Cannot build the device emulator in {folder}: {error}. "
            "Set XDG_CACHE_HOME to a writable folder."
        ) from error
    return folder


def _is_intact(library: Path) -> bool:
    """A library ends with the checksum of the rest, so that one rename puts both in place."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest()


def _install(paddle: Path, folder: Path) -> None:
    compiler, library = _compiler(), folder / LIBRARY
    why = "again, since its library is damaged" if os.path.lexists(library) else "once"
    print(f"vendor_layers: compiling the device emulator, {why}, into {folder}.", file=sys.stderr)
    for level in (settings.cache_folder(), folder.parent, folder):
        if level != settings.cache_folder() and os.path.lexists(level) and not level.is_dir():
            level.unlink(missing_ok=True)
        level.mkdir(_OWNER_WRITES, parents=True, exist_ok=True)
    # Concurrent builds need no lock: each has its own folder, and the rename is atomic.
    with tempfile.TemporaryDirectory(prefix="build-", dir=folder.parent) as scratch:
        built = _build(compiler, paddle, Path(scratch))
        content = built.read_bytes()
        built.write_bytes(content + hashlib.sha256(content).digest())
        built.chmod(built.stat().st_mode & _OWNER_WRITES)
        if library.is_dir():
            _remove(library)
        built.replace(library)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _paddle_folder() -> Path:
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        raise BackendError(
            "The device emulator needs Paddle. Install it with: pip install 'vendor_layers[cpu]'"
        )
    return Path(spec.origin).parent


def _cache_key(paddle: Path) -> str:
    # This file also names Paddle's commit and build options, on which the plug-in's ABI depends.
    build = (paddle / "version" / "__init__.py").read_text(encoding="utf-8")
    digest = hashlib.sha256(build.encode())
    options = shlex.split(settings.text("CXX") or "")[1:]  # such as -fsanitize=address
    digest.update(shlex.join(options).encode())
    for source in (Path(__file__), *sorted(_SOURCES.rglob("*.*"))):
        digest.update(source.read_bytes())
    version = re.search(r"full_version\s*=\s*['\"]([\w.+-]+)", build)
    release = version[1] if version else "unknown"
    return f"paddle-{release}-{platform.machine()}-{digest.hexdigest()[:16]}"


def _compiler() -> list[str]:
    chosen = settings.text("CXX")
    candidates = [shlex.split(chosen)] if chosen else [["g++"], ["c++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    cause = f"CXX={chosen!r} is not a program" if chosen else "none is on PATH"
    raise BackendError(
        f"The device emulator needs a C++17 compiler, but {cause}. "
        "Install one (on Debian or Ubuntu: apt install g++), or set CXX to its path."
    )


def _build(compiler: list[str], paddle: Path, scratch: Path) -> Path:
    includes = f"-I{paddle / 'include'}", f"-I{_SOURCES}"

    def compile_one(source: Path) -> str:
        output = str(scratch / f"{source.stem}.o")
        level = "-O2" if source.name in _OPTIMISED else "-O0"
        _run([*compiler, *_FLAGS, level, *includes, "-c", str(source), "-o", output])
        return output

    with ThreadPoolExecutor(_PARALLEL_STEPS) as pool:
        objects = list(pool.map(compile_one, sorted(_SOURCES.glob("*.cc"))))
    library = scratch / LIBRARY
    # No rpath: Paddle has loaded its libraries by then, so environments can share one build.
    # PaddleNLP reopens the plug-in by its bare file name, which only the soname makes work.
    linking = (f"-L{paddle / 'libs'}", "-lphi_core", "-lcommon", f"-Wl,-soname,{LIBRARY}")
    # Paddle unloads a plug-in at exit, while threads and redirected calls may still be in it.
    _run([*compiler, "-shared", "-Wl,-z,nodelete", *objects, *linking, "-o", str(library)])
    return library


def _run(command: list[str]) -> None:
    try:
        result = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_STEP_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendError(
            f"The device emulator's build did not finish: {error}. Set CXX to a working compiler."
        ) from error
    if result.returncode != 0:
        raise BackendError(
            "The device emulator failed to build. It needs a C++17 compiler (set CXX to choose "
            "one) and the CPU build of Paddle 3.2.2 to 3.3.1.\n"
            f"$ {shlex.join(command)}\n{result.stderr[:4000].rstrip()}"
        )
