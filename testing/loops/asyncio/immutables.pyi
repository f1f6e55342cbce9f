"""Changes to builtin types, which Python refuses to make."""

def set_attribute(owner: type, name: str, value: object) -> None:
    """As `setattr` does for any other class, so that its subclasses inherit the change."""
