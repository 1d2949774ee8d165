"""The chat page. It reads through the routes here, and acts through the public API.

`timeline` says what a turn consists of, `templates/parts.html` how each part looks, and `feed`
sends a browser the parts that it lacks. History and live updates both take that one path.
"""

from sayso.web.page.routes import routes

__all__ = ["routes"]
