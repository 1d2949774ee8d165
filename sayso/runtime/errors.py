"""Errors, named for what the caller can do about them. Their text is meant for people."""


class Refused(Exception):
    """Public. The request was understood and turned down. Nothing was changed."""


class Invalid(Refused):
    pass


class NotFound(Refused):
    """It does not exist, or this person may not know that it does."""


class Forbidden(Refused):
    pass


class Conflict(Refused):
    """Not in its present state."""


class OverLimit(Refused):
    pass


class StoreUnavailable(Exception):
    """Public. The store cannot be used just now, as with a full disk. Nothing was changed."""
