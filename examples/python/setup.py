"""Builds the extension module with the project's CMake files. CMAKE_ARGS may hold more arguments for CMake."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.sdist import sdist

if importlib.util.find_spec("setuptools.command.bdist_wheel") is None:  # Without isolation, pip installs no newer one.
    sys.exit("error: building zerocore needs setuptools 70.1 or later: pip install 'setuptools>=70.1'")

HERE = Path(__file__).resolve().parent
# An sdist holds its own copy of what the build needs from the repository.
ROOT = HERE / "source" if (HERE / "source").is_dir() else HERE.parents[1]
SOURCES = ["CMakeLists.txt", ".cmake", "include", "kernels", "examples/convert", "examples/plan"]
SOURCES += ["examples/python/CMakeLists.txt", "examples/python/binding"]


def version() -> str:
    header = (ROOT / "include/zerocore/version.hpp").read_text()
    return ".".join(re.findall(r"^#define ZEROCORE_VERSION_\w+ (\d+)", header, re.MULTILINE))


def torch_settings(suffix: str) -> tuple[str, dict[str, str]]:
    """PyTorch's version, and CMake's variables."""
    try:
        import torch
        from torch.utils import cpp_extension
    except ModuleNotFoundError:
        sys.exit("error: zerocore is built against your PyTorch: install that, and give pip --no-build-isolation")
    includes = [sysconfig.get_path("include"), *cpp_extension.include_paths()]
    includes += [f"{sys.base_prefix}/include"] * (Path(sys.base_prefix, "conda-meta").is_dir())  # for its pybind11
    libraries = Path(torch.__file__).parent / "lib"
    settings = {
        "ZEROCORE_PYTHON_SUFFIX": suffix,
        "ZEROCORE_PYTHON_INCLUDES": ";".join(includes),
        "ZEROCORE_PYTHON_LIBRARIES": ";".join(f"{libraries}/lib{x}.so" for x in ("torch_python", "torch_cpu", "c10")),
    }
    if torch.version.cuda and shutil.which("nvcc"):
        usual = "native" if torch.cuda.is_available() else "80;90"
        settings |= {"ZEROCORE_RUNTIME_CUDA": "ON", "CMAKE_CUDA_ARCHITECTURES": os.environ.get("CUDAARCHS", usual)}
        settings["CMAKE_PREFIX_PATH"] = str(libraries.parents[1] / "nvidia/nccl")  # a process can load only one NCCL
    return str(torch.__version__), settings


class BuildWithCMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if not shutil.which("cmake"):
            sys.exit("error: building zerocore needs CMake: install it, as by pip install cmake")
        module = Path(self.get_ext_fullpath(extension.name)).resolve()
        built_for, settings = torch_settings(module.name.removeprefix("_core"))
        settings |= {"CMAKE_BUILD_TYPE": "Release", "CMAKE_CXX_FLAGS_RELEASE": "-O2", "CMAKE_CUDA_FLAGS_RELEASE": "-O2"}
        settings |= {"BUILD_TESTING": "OFF", "ZEROCORE_INSTALL": "OFF"}
        arguments = [f"-D{name}={value}" for name, value in settings.items()]
        jobs = os.environ.get("MAX_JOBS", str(min(os.cpu_count() or 1, 8)))
        for command in (
            ["-S", str(ROOT), "-B", self.build_temp, *arguments, *shlex.split(os.environ.get("CMAKE_ARGS", ""))],
            ["--build", self.build_temp, "--target", "python_module", "--parallel", jobs],
            ["--install", self.build_temp, "--prefix", str(module.parent)],
        ):
            subprocess.run(["cmake", *command], check=True)
        (module.parent / "_built.py").write_text(f"TORCH = {built_for!r}\nVERSION = {version()!r}\n")


class SdistWithSources(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        for source in (ROOT / name for name in SOURCES):
            for path in source.rglob("*") if source.is_dir() else [source]:
                if path.is_file() and path.suffix != ".pyc":
                    copy = Path(base_dir, "source", path.relative_to(ROOT))
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, copy)


setup(
    version=version(),
    ext_modules=[Extension("zerocore._core", [])],
    cmdclass={"build_ext": BuildWithCMake, "sdist": SdistWithSources},
)
