"""OpenAI's chat completions protocol, with an agent in the place of a model.

`protocol` has the schemas, `request_parser` converts a request's messages, `reply` turns a run into
text, and `commands` handles the commands that replace a card's buttons.
"""

from sayso.web.openai_api.protocol import failure, is_openai_request, no_route_message
from sayso.web.openai_api.routes import routes

__all__ = ["failure", "is_openai_request", "no_route_message", "routes"]
