"""Routes for schedules."""

from quart import Blueprint

routes = Blueprint("schedules", __name__)
