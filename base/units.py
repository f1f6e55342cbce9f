"""Quantities as people read them."""


def size_text(nbytes: int) -> str:
    """A byte count as `512 B` or `4.0 KiB`."""
    size = float(nbytes)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{nbytes} B" if unit == "B" else f"{size:.1f} {unit}"
