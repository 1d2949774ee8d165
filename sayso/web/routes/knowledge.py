"""Routes for knowledge."""

from quart import Blueprint

routes = Blueprint("knowledge", __name__)
