"""Names and quantities as a terminal shows them."""


def printable(text: str) -> str:
    """The text with whatever could steer a terminal or break a line written as an escape."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
