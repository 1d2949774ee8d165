"""A long text, a part at a time."""

PAGE_CHARACTERS = 14_000  # With a heading, it stays within what a result may hold by default.


def page(text: str, offset: int, size: int = PAGE_CHARACTERS, name: str = "it") -> str:
    end = offset + size
    if end < len(text):
        return f"{text[offset:end]}\n[{len(text) - end} more characters; read on with offset={end}]"
    return text[offset:] or f"Nothing to read: {name} has {len(text)} characters."
