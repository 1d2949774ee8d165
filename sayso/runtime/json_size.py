"""How large JSON is, in the ways that its length does not tell."""


def holds_over(data: bytes, values: int) -> bool:
    """Without parsing it: outside the strings, each value follows a comma or a bracket."""
    if len(data) <= values:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside = b"".join(unescaped.split(b'"', 4 * values)[::2])  # A key and a text have four.
    return sum(map(outside.count, b",[{")) > values


def deeper_than(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(deeper_than(item, levels - 1) for item in items)
