"""What the installed files tell about Paddle, without the seconds that importing it takes."""

from __future__ import annotations

import importlib.util
import runpy
from pathlib import Path

from vendor_layers.core import settings


def has_only_the_cpu() -> bool:
    """Whether this is surely the CPU build, with no plug-in. If not, only Paddle can tell."""
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        return False
    package = Path(spec.origin).parent
    plugins = settings.inherited().get("CUSTOM_DEVICE_ROOT")
    if plugins or (plugins is None and (package.parent / "paddle_custom_device").exists()):
        return False
    # The other builds have other names, such as paddlepaddle_gpu, and overwrite this one's files.
    names = {path.name.partition("-")[0] for path in package.parent.glob("paddlepaddle*.dist-info")}
    if names != {"paddlepaddle"}:
        return False
    build = runpy.run_path(str(package / "version" / "__init__.py"))
    return build.get("cuda_version") == build.get("xpu_xre_version") == "False"


def plugin_libraries() -> list[Path]:
    """The files that Paddle has tried to load. It sets the variable as it is imported."""
    root = settings.text("CUSTOM_DEVICE_ROOT")
    return sorted(Path(root).glob("*.so")) if root else []
