"""Build single sign-on from the settings. Without it, its library is not imported."""

from sayso.config import Settings
from sayso.config.single_sign_on import DISCOVERY_PATH
from sayso.datadir import CannotStart
from sayso.runtime.core import diagnostics
from sayso.runtime.ports.single_sign_on import PATH, SingleSignOn


def single_sign_on(settings: Settings) -> SingleSignOn | None:
    if (entry := settings.sso) is None:
        return None
    if extra := diagnostics.missing_extra("sso", "authlib"):
        raise CannotStart(f"[sso] needs {extra}")
    from sayso.adapters.openid import OpenIdProvider, Registration

    registration = Registration(
        discovery_url=entry.address + DISCOVERY_PATH,
        client_id=entry.client_id,
        client_secret=entry.client_secret.get_secret_value() if entry.client_secret else None,
        redirect_uri=redirect_uri(settings),
        scopes=entry.scopes,
        user_claim=entry.user_claim,
        groups_claim=entry.groups_claim,
    )
    return SingleSignOn(
        provider=OpenIdProvider(registration),
        issuer=entry.address,
        gateway_url=_gateway_url(settings),
        session_seconds=entry.session,
        groups_by_role={
            "admin": entry.admins or (),
            "approver": entry.approvers or (),
            "member": entry.members or (),
        },
    )


def redirect_uri(settings: Settings) -> str:
    return f"{_gateway_url(settings)}{PATH}/callback"


def _gateway_url(settings: Settings) -> str:
    return (settings.server.public_url or settings.server.url()).rstrip("/")
