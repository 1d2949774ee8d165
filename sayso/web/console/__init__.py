"""The console's pages, other than the chat. They are rendered here, and act through the API.

A page is a function in this package and a template in `templates/console/`. `static/forms.js`
submits its forms, and `static/live.js` refreshes the elements that are marked `data-live`.
"""

from sayso.web.console import (
    activity,
    agents,
    audit,
    conversations,
    managed_settings,
    resources,
    schedules,
    settings,
    team,
    usage,
)
from sayso.web.console.pages import routes

__all__ = [
    "activity",
    "agents",
    "audit",
    "conversations",
    "managed_settings",
    "resources",
    "routes",
    "schedules",
    "settings",
    "team",
    "usage",
]
