"""Routes for files."""

from quart import Blueprint

routes = Blueprint("files", __name__)
