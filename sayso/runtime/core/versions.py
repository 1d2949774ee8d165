"""Versions of what people edit, so that a change based on an old read cannot undo a newer one."""

import hashlib

import orjson

from sayso.runtime.core.errors import Outdated


def of(editable: object) -> str:
    """Return the version of a record, or of any JSON value. Give secrets only in encrypted form."""
    return hashlib.sha256(orjson.dumps(editable, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


def check(expected: str | None, editable: object) -> None:
    """Refuse a change that is based on another version. Call this with the row locked."""
    if expected is not None and expected != of(editable):
        raise Outdated("This was changed elsewhere in the meantime. Check it, and try again.")
