"""The Prometheus metrics route. Metrics cover all tenants, so a tenant's admin cannot read it."""

from quart import current_app

from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.values import OPERATOR
from sayso.web import auth
from sayso.web.http import Bare
from sayso.web.router import Routes

routes = Routes("metrics")


@routes.get("/metrics")
@auth.for_scrapers
async def metrics() -> Bare[str]:
    """Read the Prometheus metrics, with the admin token or the metrics token."""
    if auth.caller() != OPERATOR:
        raise Forbidden("Metrics need the admin token, or [telemetry] metrics_token.")
    text = await current_app.extensions["metrics"]()
    return Bare(text, content_type="text/plain; version=0.0.4; charset=utf-8")
