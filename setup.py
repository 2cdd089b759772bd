"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
import runpy
from pathlib import Path

import jaxlib
from setuptools import Extension, setup

KERNELS = Path("caps_jax/kernels")
NAME = runpy.run_path(str(KERNELS / "sources.py"))["library_name"]()

setup(
    ext_modules=[
        Extension(
            f"caps_jax.kernels.{NAME}",
            sources=sorted(path.as_posix() for path in KERNELS.glob("cpp/*.cc")),
            language="c++",
            extra_compile_args=[
                "-std=c++17",
                "-O2",
                "-g0",
                "-ffp-contract=fast",
                "-fvisibility=hidden",
                "-isystem",
                str(Path(jaxlib.__file__).parent / "include"),
            ],
            py_limited_api=True,  # It uses nothing of Python's, so one build serves every version.
            optional=os.environ.get("CAPS_JAX_REQUIRE_KERNEL") != "1",
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
