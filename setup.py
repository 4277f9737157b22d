"""pyproject.toml has all but the kernels. If those cannot be built, the install goes on without them."""

import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("onnxloss", "kernels")


class BuildKernels(build_ext):
    """The library is no Python module, so setuptools' own way to compile is not used."""

    def run(self) -> None:
        folder = KERNELS if self.inplace or self.editable_mode else self.build_lib / KERNELS
        if failure := runpy.run_path(str((KERNELS / "build.py").resolve()))["build_in"](folder):
            self.warn(f"The kernels were not built: {failure}.")

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(
    ext_modules=[Extension("onnxloss.kernels.compiled", sources=[])],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # one wheel serves every Python
)
