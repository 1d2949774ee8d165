"""The chat page. It reads through the routes in this package, and acts through the public API.

`timeline` lists the parts of a turn, `templates/parts.html` renders each part, and `feed` sends a
browser the parts that it does not have yet. History and live updates use the same code.
"""

from sayso.web.page.routes import routes

__all__ = ["routes"]
