"""The [sso] table, for single sign-on by OpenID Connect."""

from typing import Self

from pydantic import Field, model_validator

from sayso.config.fields import Duration, OneOrMore, Secret, Table, Text, Url
from sayso.config.mcp import is_protected
from sayso.runtime.ports.single_sign_on import ANYONE

DISCOVERY_PATH = "/.well-known/openid-configuration"


class SsoSettings(Table):
    issuer: Url
    client_id: Text
    client_secret: Secret | None = None
    admins: OneOrMore | None = None
    approvers: OneOrMore | None = None
    members: OneOrMore | None = None
    groups_claim: Text = "groups"
    user_claim: Text = "email"
    scopes: list[Text] = Field(default_factory=list)
    session: Duration = 12 * 3600

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not is_protected(self.issuer):
            raise ValueError("issuer must be an https address")
        if not (self.admins or self.approvers or self.members):
            raise ValueError("nobody could sign in. List groups as admins, approvers or members")
        if ANYONE in (*(self.admins or ()), *(self.approvers or ())):
            raise ValueError(f'only members can be "{ANYONE}". Name groups for the other roles')
        return self

    @property
    def address(self) -> str:
        """The issuer, whether it was written with a final slash or as its discovery document."""
        return self.issuer.rstrip("/").removesuffix(DISCOVERY_PATH)
