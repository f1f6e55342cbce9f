"""Finding kernels by name, in this process and in the libraries that plug in."""

import difflib
from typing import Any

from millstream.base.errors import KernelError
from millstream.kernels import ops
from millstream.kernels.definition import defined
from millstream.kernels.kernel import Kernel
from millstream.streams.core import Launchable

ENTRY_POINTS = "millstream.kernels"


def find_kernel(name: str) -> Kernel:
    """The built-in op of this name, or else the latest kernel that was defined with it.

    `"library:name"` looks in the module that the entry point `library` of the group
    `millstream.kernels` names, importing it if need be.
    """
    library, _, bare = name.rpartition(":")
    kernels = _kernels_in(_load(library)) if library else {**defined, **_kernels_in(ops)}
    if bare not in kernels:
        close = difflib.get_close_matches(bare, kernels, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else "Import the module that defines it."
        place = f" in the library {library!r}" if library else ""
        raise KernelError(f"There is no kernel named {bare!r}{place}. {advice}")
    found: Kernel = kernels[bare]
    return found


def _kernels_in(module: object) -> dict[str, Any]:
    members = getattr(module, "__dict__", {}).items()
    return {name: member for name, member in members if isinstance(member, Launchable)}


def _load(library: str) -> object:
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    installed = {entry.name: entry for entry in entry_points(group=ENTRY_POINTS)}
    if library not in installed:
        raise KernelError(
            f"No kernel library named {library!r} is installed (found: "
            f"{', '.join(sorted(installed)) or 'none'}). Install the package that declares it "
            f"under the entry points {ENTRY_POINTS!r}."
        )
    try:
        return installed[library].load()
    except Exception as error:
        raise KernelError(
            f"The kernel library {library!r} ({installed[library].value}) failed to load: "
            f"{error!r}. Mend or reinstall its package."
        ) from error
