"""Only the C kernels are declared here; setup.cfg has the rest."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "vendor_layers.backends.cpu._kernels",
    sources=sorted(glob("backends/cpu/kernels/*.c")),
    depends=sorted(glob("backends/cpu/kernels/*.h")),
    libraries=["m", "pthread"],
    extra_compile_args=[
        "-O3",
        "-g0",
        "-std=gnu11",
        "-ffp-contract=fast",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
    ],
    optional=True,  # without a compiler the install succeeds, and `explain` says what is slower
)
setup(ext_modules=[kernels])
