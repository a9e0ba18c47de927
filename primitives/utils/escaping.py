"""Makes text from users and files safe to print."""


def escape_unprintable(text: str) -> str:
    """Return `text` with each unprintable character, line breaks included, as an escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
