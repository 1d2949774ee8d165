"""Set an SDK's attribute where the SDK has no public option for it."""

from sayso.channels.port import Misconfigured


def replace_attribute(target: object, name: str, value: object) -> None:
    """Set an attribute that must already exist.

    If a new version of the SDK renamed the attribute, a plain assignment would succeed and have no
    effect, and traffic could then bypass the proxy or go to the wrong server.
    """
    if not hasattr(target, name):
        owner = target if isinstance(target, type) else type(target)
        raise Misconfigured(
            f"this version of the platform's library has no {owner.__name__}.{name}: "
            "install a version that Sayso's requirements allow"
        )
    setattr(target, name, value)
