"""Finds the settings that work only if the gateway serves HTTP."""

from sayso.config import Settings
from sayso.datadir import CannotStart
from sayso.wiring import mcp


def why_http_is_needed(settings: Settings) -> str | None:
    if webhooks := settings.webhook_channels:
        return f"channels.{webhooks[0]} has a webhook"
    if personal := mcp.personal_names(settings):
        return f"People sign in to mcp.{personal[0]} in a browser"
    return None


def require_http(settings: Settings, *, has_http: bool) -> None:
    """Refuse a reload that needs HTTP, on a gateway that started without it."""
    if not has_http and (why := why_http_is_needed(settings)):
        raise CannotStart(f"{why}, but this gateway serves no HTTP. That needs a restart.")
