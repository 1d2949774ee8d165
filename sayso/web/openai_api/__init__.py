"""OpenAI's chat completions protocol, with an agent in the place of a model.

`protocol` has its shapes, `reading` turns its messages into ours, and `reply` words a run.
"""

from sayso.web.openai_api.protocol import failure, is_asked, no_route
from sayso.web.openai_api.routes import routes

__all__ = ["failure", "is_asked", "no_route", "routes"]
