"""Builds the native core. On a machine with no C compiler, it asks pip for Zig's."""

import os
import shutil
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError, PlatformError

FOLDERS = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
# Cython finds a module by its dotted name, which our folders don't spell out. So the sources are
# copied here, where they outlast one install, and the next compiles only what has changed.
CACHE = Path("build", f"cython{sysconfig.get_config_var('EXT_SUFFIX')}").with_suffix("")
STAGED = {
    CACHE.joinpath("source", *package.split("."), path.relative_to(folder)): path
    for package, folder in FOLDERS.items()
    for path in sorted(Path(folder).rglob("*"))
    if path.suffix in (".h", ".pxd", ".pxi", ".pyx")
}
MODULES = {
    ".".join(copy.relative_to(CACHE / "source").with_suffix("").parts): copy
    for copy in STAGED
    if copy.suffix == ".pyx"
}
DIRECTIVES = {"auto_pickle": False, "freethreading_compatible": True, "language_level": 3}
FLAGS = ["-O2", "-g0", "-fno-strict-aliasing", "-Werror=incompatible-pointer-types"]
if sys.platform == "linux":  # A launch makes dozens of short calls into the interpreter.
    FLAGS += ["-fno-plt"]
LOOP_FLAGS = ["-O3"]  # The casts are to be vectorized.
ZIG = [sys.executable, "-m", "ziglang", "cc"]


def lacks_compiler() -> bool:
    """Zig's can stand in only for one that takes Unix's options."""
    if os.name != "posix":
        return False
    with tempfile.TemporaryDirectory() as folder:
        (probe := Path(folder, "probe.c")).write_text("#include <stdlib.h>\nint probe;\n")
        command = build_ext(Distribution({"ext_modules": [Extension("probe", [str(probe)])]}))
        command.build_lib = command.build_temp = folder
        command.ensure_finalized()
        try:
            command.run()
        except (BaseError, CCompilerError, OSError):
            return True
    return False


def check_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        version = sysconfig.get_python_version()
        raise PlatformError(
            f"millstream needs Python's C headers, and finds none in "
            f"{sysconfig.get_path('include')}. "
            f"Install python{version}-dev on Debian or Ubuntu, or python{version}-devel on Fedora, "
            "RHEL or Amazon Linux, and try again."
        )


def stage() -> None:
    if not set(CACHE.glob("source/**/*.p[xy][dix]")) <= STAGED.keys():
        shutil.rmtree(CACHE)  # Cython would still find a header that has been moved or deleted.
    for copy, source in STAGED.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        for package in copy.relative_to(CACHE / "source").parents[:-1]:
            (CACHE / "source" / package / "__init__.py").open("a").close()
        if not copy.exists() or copy.read_bytes() != source.read_bytes():
            shutil.copyfile(source, copy)


class Build(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.inplace = False  # Beside its source, a stale build would hide later edits.
        self.parallel = self.parallel or os.cpu_count()

    def build_extensions(self) -> None:
        check_headers()
        if USES_ZIG:
            lookup = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
            self.compiler.set_executables(
                compiler_so=[*ZIG, "-fPIC", "-DNDEBUG", "-fwrapv"],
                linker_so=[*ZIG, "-shared", *lookup],
            )
        self._translate()
        targets = [Path(self.get_ext_fullpath(name)) for name in MODULES]
        usual = self.build_lib, self.build_temp
        self.build_lib, self.build_temp = str(CACHE / "lib"), str(CACHE / "objects")
        try:
            super().build_extensions()
            for name, target in zip(MODULES, targets, strict=True):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)  # A running program may have it mapped.
                shutil.copy(self.get_ext_fullpath(name), target)
        finally:
            self.build_lib, self.build_temp = usual

    def _translate(self) -> None:
        from Cython.Build import cythonize

        stage()
        generated = cythonize(
            [Extension(name, [str(copy)]) for name, copy in MODULES.items()],
            include_path=[str(CACHE / "source")],
            compiler_directives=DIRECTIVES,
            nthreads=self.parallel if sys.platform == "linux" else 0,
            quiet=True,
        )
        for extension, made in zip(self.extensions, generated, strict=True):
            extension.sources, extension.depends = made.sources, made.depends
            if self.compiler.compiler_type == "unix":
                has_loops = extension.name.endswith(".machine")
                extension.extra_compile_args = FLAGS + LOOP_FLAGS * has_loops
                extension.libraries = ["m"] * has_loops


if __name__ == "__main__":  # Cython's worker processes may import this file.
    USES_ZIG = lacks_compiler()
    if USES_ZIG:
        print("millstream found no C compiler, and is fetching one: ziglang.", file=sys.stderr)
    setup(
        ext_modules=[Extension(name, [str(STAGED[copy])]) for name, copy in MODULES.items()],
        cmdclass={"build_ext": Build},
        setup_requires=["ziglang"] if USES_ZIG else [],
    )
