"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """Control characters are spelt out, so that a terminal does not obey them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
