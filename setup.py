"""Compiles each module that has a `.pxd` file beside it, and the one `.pyx`. Without a C compiler,
none is compiled.

`MILLSTREAM_COMPILE=0` leaves them uncompiled too, and `MILLSTREAM_COMPILE=1` makes a failure fatal.
"""

import os
import shutil
import sys
import sysconfig
import tomllib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

FOLDERS = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
DECLARED = {
    ".".join([package, *path.relative_to(folder).with_suffix("").parts]): path
    for package, folder in FOLDERS.items()
    for path in sorted([*Path(folder).rglob("*.pxd"), *Path(folder).rglob("*.pyx")])
}
MODULES = [name for name in DECLARED if name != "millstream.base.native"]  # That is only inlined.
WANTED = os.environ.get("MILLSTREAM_COMPILE")
# It outlasts one install, so that the next compiles only what has changed.
CACHE = Path("build", f"cython{sysconfig.get_config_var('EXT_SUFFIX')}").with_suffix("")
# Cython wraps another module's C method wrongly if it is passed as a value, and only C notices.
FLAGS = ["-O2", "-g0", "-fno-plt", "-Werror=incompatible-pointer-types", "-Wno-array-bounds"]
LOOP_FLAGS = ["-O3", "-fno-strict-aliasing"]  # The casts are to be vectorized, and read raw bytes.
DIRECTIVES = {
    "annotation_typing": False,  # The annotations are for mypy. C types are in the .pxd files.
    "auto_pickle": False,
    "freethreading_compatible": True,
    "language_level": 3,
    "nonecheck": True,
}


def stage(name: str) -> str:
    """Cython finds a .pxd file by the module's dotted name, which our folders don't spell out."""
    target = CACHE.joinpath("source", *name.split("."))
    target.parent.mkdir(parents=True, exist_ok=True)
    for package in target.relative_to(CACHE / "source").parents[:-1]:
        if not (marker := CACHE / "source" / package / "__init__.py").exists():
            marker.touch()
    declared = DECLARED[name]
    own = [declared] if declared.suffix == ".pyx" else [declared, declared.with_suffix(".py")]
    for source in (*declared.parent.glob("*.h"), *own):
        copy = target.with_name(source.name)
        if not copy.exists() or copy.read_bytes() != source.read_bytes():
            shutil.copyfile(source, copy)
    return str(copy)


class Compile(build_ext):
    """All or none, since the compiled modules call each other in C."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.inplace = False  # Beside its source, a stale build would hide later edits.
        self.parallel = self.parallel or os.cpu_count()

    def build_extensions(self) -> None:
        targets = [Path(self.get_ext_fullpath(name)) for name in MODULES]
        for target in targets:
            target.unlink(missing_ok=True)
        try:
            built = [] if WANTED == "0" else self._compile()
        except (BaseError, CCompilerError) as error:
            if WANTED == "1":
                raise
            print(f"millstream will run uncompiled, and more slowly: {error}", file=sys.stderr)
            built = []
        for path, target in zip(built, targets, strict=False):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)

    def get_outputs(self) -> list[str]:
        return [path for path in super().get_outputs() if os.path.exists(path)]

    def _compile(self) -> list[str]:
        from Cython.Build import cythonize

        CACHE.mkdir(parents=True, exist_ok=True)
        (probe := CACHE / "probe.c").write_text("#include <Python.h>\n")
        self.compiler.compile([str(probe)], str(CACHE / "objects"))
        flags = FLAGS if self.compiler.compiler_type == "unix" else []
        sources = {name: stage(name) for name in DECLARED}
        generated = cythonize(
            [Extension(name, [sources[name]]) for name in MODULES],
            include_path=[str(CACHE / "source")],
            compiler_directives=DIRECTIVES,
            nthreads=self.parallel if sys.platform == "linux" else 0,
            quiet=True,
        )
        for extension, made in zip(self.extensions, generated, strict=True):
            extension.sources, extension.depends = made.sources, made.depends
            extension.extra_compile_args = flags
            if flags and DECLARED[extension.name].suffix == ".pyx":
                extension.extra_compile_args = [*flags, *LOOP_FLAGS]
                extension.libraries = ["m"]
        usual = self.build_lib, self.build_temp
        self.build_lib, self.build_temp = str(CACHE / "lib"), str(CACHE / "objects")
        try:
            super().build_extensions()
            return [self.get_ext_fullpath(name) for name in MODULES]
        finally:
            self.build_lib, self.build_temp = usual


if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(
        ext_modules=[Extension(name, [str(DECLARED[name])]) for name in MODULES],
        cmdclass={"build_ext": Compile},
    )
