"""The console's pages beside the chat. Each is drawn from the store, and acts through the API.

A page is a function here and a template in `templates/console/`. `static/forms.js` sends its
forms, and `static/live.js` keeps the parts that are marked `data-live` up to date.
"""

from sayso.web.console import activity, agents, resources, team, usage
from sayso.web.console.pages import routes

__all__ = ["activity", "agents", "resources", "routes", "team", "usage"]
