"""The native kernel. All else about the package is in pyproject.toml."""

import sys
import sysconfig

from setuptools import Extension, setup

FOLDER = "runtime_manager/comm/backends/shm"

kernel = Extension(
    "runtime_manager.comm.backends.shm._kernel",
    sources=[f"{FOLDER}/module.c", f"{FOLDER}/kernel.c"],
    depends=[f"{FOLDER}/kernel.h"],
    extra_compile_args=["-std=c11", "-O3", "-fopenmp-simd", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,  # Without a compiler the install goes on, and the runtime uses gloo.
)

# The futex is Linux's, and a Python without the GIL has no stable ABI.
if sys.platform == "linux" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp310"}})
else:
    setup()
