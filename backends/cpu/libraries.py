"""Loads the oneDNN that Paddle ships, and our own optional C kernels."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import re
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import paddle

from vendor_layers.backend import Refusal, Unsupported
from vendor_layers.errors import UsageError
from vendor_layers.toolkit import env_lower

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_PADDLE_LIBRARIES = Path(paddle.__file__).parent / "libs"
_AVX512_BF16 = 0xE7  # oneDNN's dnnl_cpu_isa_avx512_core_bf16; later sets include its bits
_TYPES = {"c": ctypes.c_char, "f": ctypes.c_float, "i": ctypes.c_int64}
_TYPES |= dict.fromkeys("op", ctypes.c_void_p)
_GEMM = "cciiifpipifpi"

# The arguments of each function in kernels/: float, integer, pointer, or a pointer to an output.
SIGNATURES = {
    "adamw": "oooopi",
    "add": "ppoii",
    "add_to": "opi",
    "append": "popi",
    "attend_forward": "ppppoopiif",
    "attend_backward": "pppppppooopiif",
    "checksum": "poi",
    "choose_token": "oipo",
    "coded_dot": "ppppppoi",
    "coded_panels": "ppppppoiiop",
    "combine_rows": "pppoiiii",
    "combine_rows_backward": "ppppooiiii",
    "cross_entropy_forward": "ppooii",
    "cross_entropy_backward": "ppppoii",
    "decode": "pppppoii",
    "decoder_stages": "ppii",
    "embedding_gradient": "ppoiii",
    "few_rows_matmul": "pppoiiiiii",
    "gelu": "ppoii",
    "half_rows_matmul": "pppoi",
    "layer_norm_forward": "pppooiif",
    "layer_norm_backward": "ppppoooii",
    "rms_norm_forward": "pppoooiif",
    "rms_norm_again": "pppoiii",
    "rms_norm_backward": "pppppooooiii",
    "rotary": "pppopii",
    "rotary_attention": "pppoopopiif",
    "sum_of_squares": "poi",
    "swiglu_forward": "ppoiiii",
    "swiglu_backward": "pppoooiiii",
    "to_bfloat16": "poiii",
}
# A recording is told of each call, after it: its name, its function and its arguments.
listener: ContextVar[Callable[[str, Any, Any], None] | None] = ContextVar("listener", default=None)


def _bind(library: ctypes.CDLL, name: str, signature: str) -> Any:
    function: Any = library[name]
    function.argtypes = [_TYPES[letter] for letter in signature]
    return function


class OneDnn:
    """Row-major matmuls. `gemm_bfloat16` is None where the processor has no such instructions."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.gemm = _bind(library, "dnnl_sgemm", _GEMM)
        self.gemm_address = ctypes.cast(self.gemm, ctypes.c_void_p).value or 0
        self.gemm_bfloat16 = None
        has_instructions = library.dnnl_get_effective_cpu_isa() & _AVX512_BF16 == _AVX512_BF16
        if has_instructions and hasattr(library, "dnnl_gemm_bf16bf16f32"):
            self.gemm_bfloat16 = _bind(library, "dnnl_gemm_bf16bf16f32", _GEMM)


def note_gemm() -> None:
    """Call it with each use of oneDNN, which a recording cannot repeat."""
    if (listen := listener.get()) is not None:
        listen("gemm", None, ())


def load_onednn() -> OneDnn | Refusal:
    remedy = "Install Paddle's x86-64 Linux wheel, which ships it."
    found = sorted(_PADDLE_LIBRARIES.glob("libdnnl.so*"))
    if not found:
        return Unsupported("this Paddle has no oneDNN library", remedy)
    try:
        return OneDnn(ctypes.CDLL(str(found[0])))
    except (OSError, AttributeError) as error:
        return Refusal(f"Paddle's oneDNN does not load: {error}", remedy)


def _widest_allowed() -> str:
    name = env_lower("VENDOR_LAYERS_MAX_CPU_ISA") or INSTRUCTION_SETS[-1]
    if (plain := re.sub("[-_ ]", "", name)) not in INSTRUCTION_SETS:
        raise UsageError(
            f"VENDOR_LAYERS_MAX_CPU_ISA={name!r} is not an instruction set. "
            f"Use one of {', '.join(INSTRUCTION_SETS)}."
        )
    return plain


class Kernels:
    """The functions of `SIGNATURES`, in the best instruction set that this processor has."""

    def __init__(self, library: ctypes.CDLL) -> None:
        library.best_instruction_set.restype = ctypes.c_char_p
        best = library.best_instruction_set().decode()
        self.instruction_set = min(best, _widest_allowed(), key=INSTRUCTION_SETS.index)
        self.library = library
        for name in SIGNATURES:
            function = self.unwatched(name)
            function.errcheck = functools.partial(after_kernel, name)
            setattr(self, name, function)
        self.has_pair_instruction = bool(library[f"choose_pair_products_{self.instruction_set}"]())
        self.run_calls = _bind(library, "run_calls", "pi")
        self.run_calls.errcheck = _check_memory
        openmp = _PADDLE_LIBRARIES / "libiomp5.so"
        if openmp.exists():  # a second thread pool would fight Paddle's for the cores
            threads = ctypes.CDLL(str(openmp))
            library.use_threads(threads.GOMP_parallel, threads.omp_get_max_threads)

    def unwatched(self, name: str) -> Any:
        """The bare function, whose caller must see to `after_kernel`."""
        return _bind(self.library, f"{name}_{self.instruction_set}", SIGNATURES[name])

    def __getattr__(self, name: str) -> Callable[..., None]:
        raise AttributeError(name)  # declared so that type checkers accept the bound names


def _check_memory(status: int, function: Any, arguments: Any) -> None:
    if status:
        raise MemoryError(f"{function.__name__} could not allocate its working memory.")


def after_kernel(name: str, status: int, function: Any, arguments: Any) -> None:
    if status:
        _check_memory(status, function, arguments)
    if (listen := listener.get()) is not None:
        listen(name, function, arguments)


def load_kernels() -> Kernels | Refusal:
    remedy = "Install a C compiler, then reinstall vendor_layers with pip's --no-cache-dir."
    spec = importlib.util.find_spec("vendor_layers.backends.cpu._kernels")
    if spec is None or spec.origin is None:
        return Refusal("the C kernels were not built, so Paddle's slower operators run", remedy)
    try:
        return Kernels(ctypes.CDLL(spec.origin))
    except (OSError, AttributeError) as error:
        return Refusal(f"the C kernels do not load: {error}", remedy)
