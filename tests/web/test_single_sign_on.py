"""Single sign-on, against a provider of our own that can misbehave."""

import contextlib
import html

import aiohttp
import pytest

from sayso import config
from sayso.web.auth import PAGE_HEADER
from tests.fakes.identity_provider import SECRET, FakeProvider, new_key
from tests.support.api import Api
from tests.support.world import mark

ROLES = {"admins": "ops", "approvers": "leads", "members": ["staff", "sre"]}
ANN = "web:ann@example.com"


@pytest.fixture
async def provider(world):
    async with FakeProvider() as provider, contextlib.AsyncExitStack() as provider.browsers:
        world.configure(sso=provider.settings | ROLES)
        yield provider


async def new_browser(world, provider):
    jar, headers = aiohttp.CookieJar(unsafe=True), {PAGE_HEADER: "1"}
    session = aiohttp.ClientSession(cookie_jar=jar, headers=headers)
    return Api(await provider.browsers.enter_async_context(session), world.api.url, token=None)


async def sign_in(world, provider, name, *groups, page="/", **claims):
    """A new browser, with the `status`, `text` and `path` of the page that it ends on."""
    provider.claims = {"sub": name, "email": f"{name}@example.com", "groups": groups} | claims
    browser = await new_browser(world, provider)
    async with browser.request("GET", "/login/sso", params={"next": page}) as response:
        browser.status, browser.path = response.status, str(response.url.relative())
        browser.text = html.unescape(await response.text())
    return browser


async def roles(world):
    return {each["id"]: each["role"] for each in await world.api.data("GET", "/api/v1/people")}


async def is_signed_in(browser):
    return await browser.code("GET", "/api/v1/agents") == 200


@pytest.mark.both_databases
async def test_the_highest_group_gives_the_role(world, provider):
    api = await world.start()
    ann = await sign_in(world, provider, "Ann", "staff", "ops", page="/console/runs?status=FAILED")
    assert (ann.status, ann.path) == (200, "/console/runs?status=FAILED")
    await sign_in(world, provider, "bob", "leads")
    cy = await sign_in(world, provider, "cy", "staff")
    assert list((await roles(world)).items()) == [
        (ANN, "admin"),
        ("web:bob@example.com", "approver"),
        ("web:cy@example.com", "member"),
    ]
    assert await cy.code("GET", "/api/v1/people") == 403
    assert (await cy.chat("hi"))["status"] == "COMPLETED"
    assert await api.data("GET", "/api/v1/tokens") == []
    assert next(e["actor"] for e in world.audit_entries() if e["kind"] == "signed_in") == ANN


@pytest.mark.parametrize(
    ("claims", "told"),
    [
        ({"groups": ["guests"]}, "Your provider names these: guests"),
        ({"groups": None}, "groups_claim"),
        ({"email_verified": False}, "has not verified"),
        ({"email": None}, "sent no email"),
        ({"email": "admin"}, "cannot be a user's name"),
        ({"email": "a b@example.com"}, "cannot be a user's name"),
        ({"nonce": "another"}, "nonce"),
        ({"aud": "another-client"}, "aud"),
        ({"iss": "https://elsewhere.invalid"}, "iss"),
        ({"exp": 1}, "expired"),
    ],
)
async def test_a_refused_sign_in_says_why(world, provider, claims, told):
    await world.start()
    ann = await sign_in(world, provider, "ann", "ops", **claims)
    assert ann.status == 401 and told in ann.text and "Continue with single sign-on" in ann.text
    assert not await is_signed_in(ann) and await roles(world) == {}


async def test_a_token_that_another_key_signed_is_refused(world, provider):
    await world.start()
    provider.signing_key = new_key()
    assert "signature" in (await sign_in(world, provider, "ann", "ops")).text


async def test_groups_can_come_from_userinfo_and_from_a_nested_claim(world, provider):
    await world.start(sso=provider.settings | ROLES | {"groups_claim": "realm.roles"})
    provider.userinfo = {"realm": {"roles": ["leads"]}}
    await sign_in(world, provider, "ann")
    assert await roles(world) == {ANN: "approver"}
    provider.userinfo = {"sub": "someone-else", "realm": {"roles": ["ops"]}}
    assert (await sign_in(world, provider, "ann")).status == 401


async def test_a_wrong_secret_or_a_provider_that_is_down_is_named(world, provider):
    await world.start(sso=provider.settings | ROLES | {"client_secret": "not-the-secret"})
    assert "invalid_client" in (await sign_in(world, provider, "ann", "ops")).text
    await world.start(sso=provider.settings | ROLES | {"issuer": "http://127.0.0.1:1"})
    assert "127.0.0.1 cannot be reached" in (await sign_in(world, provider, "ann", "ops")).text
    assert "cannot be reached" in (await world.command("doctor"))[1]
    assert SECRET not in str(world.audit_entries())


async def test_a_sign_in_ends_only_in_the_browser_that_began_it(world, provider):
    await world.start()
    provider.claims = {"sub": "ann", "email": "ann@example.com", "groups": ["ops"]}
    first, second = await new_browser(world, provider), await new_browser(world, provider)
    url = f"{world.api.url}/login/sso"
    for _ in range(2):
        async with first.http.get(url, allow_redirects=False) as response:
            url = response.headers["Location"]
    for browser, status in ((second, 401), (first, 200), (first, 401)):
        async with browser.http.get(url) as response:
            assert response.status == status


@pytest.mark.parametrize("page", ["//x.invalid", "/\\x.invalid", "https://x.invalid", "/\t/x"])
async def test_the_page_afterwards_is_always_sayso_s_own(world, provider, page):
    await world.start()
    provider.claims = {"sub": "ann", "email": "ann@example.com", "groups": ["ops"]}
    browser, url = await new_browser(world, provider), f"{world.api.url}/login/sso"
    for query in ({"next": page}, None, None):
        async with browser.http.get(url, params=query, allow_redirects=False) as response:
            url = response.headers["Location"]
    assert url == "/"


async def test_another_account_cannot_take_over_an_address(world, provider):
    await world.start()
    await sign_in(world, provider, "ann", "staff")
    other = await sign_in(world, provider, "ann", "staff", sub="newcomer")
    assert "another account" in other.text and not await is_signed_in(other)
    await world.api.data("DELETE", f"/api/v1/people/{ANN}")
    assert (await sign_in(world, provider, "ann", "staff", sub="newcomer")).status == 200


async def test_an_address_that_was_removed_and_erased_on_people_can_be_let_in(world, provider):
    api, path = await world.start(), f"/api/v1/people/{ANN}"
    await sign_in(world, provider, "ann", "staff")
    await api.data("DELETE", f"{path}/access")  # The page offers Erase only after this.
    await api.data("DELETE", path)
    assert (await sign_in(world, provider, "ann", "staff", sub="newcomer")).status == 401
    admin = await sign_in(world, provider, "bob", "ops", page="/console/people")
    assert ">Let in</button>" in admin.text and "Ask another admin" not in admin.text
    await api.data("PUT", f"{path}/access")
    assert (await sign_in(world, provider, "ann", "staff", sub="newcomer")).status == 200


async def test_each_sign_in_takes_the_role_anew_and_ends_older_sessions(world, provider):
    await world.start()
    first = await sign_in(world, provider, "ann", "ops")
    same = await sign_in(world, provider, "ann", "ops")
    assert await is_signed_in(first) and await is_signed_in(same)
    lower = await sign_in(world, provider, "ann", "staff")
    assert await roles(world) == {ANN: "member"} and not await is_signed_in(first)
    await sign_in(world, provider, "ann", "guests")
    assert await roles(world) == {ANN: "no access"} and not await is_signed_in(lower)


async def test_a_removed_person_stays_out_until_an_admin_lets_them_in(world, provider):
    api = await world.start()
    ann = await sign_in(world, provider, "ann", "staff")
    await api.data("DELETE", f"/api/v1/people/{ANN}/access")
    assert not await is_signed_in(ann)
    assert "no longer have access" in (await sign_in(world, provider, "ann", "staff")).text
    await api.data("PUT", f"/api/v1/people/{ANN}/access")
    assert (await sign_in(world, provider, "ann", "staff")).status == 200


@pytest.mark.both_databases
async def test_a_rule_can_name_a_group_of_the_provider(world, provider):
    rule = {"tool": "shell", "action": "ask", "approvers": ["sso:sre"], "quorum": 2}
    api = await world.start(guard=[rule])
    world.model.on("go", mark("ran"), "Done.")
    run = await api.chat("go")
    ann, bob = [await sign_in(world, provider, name, "sre") for name in ("ann", "bob")]
    assert await (await sign_in(world, provider, "cy", "ops")).decide(run) == 403
    assert await ann.decide(run) == 200
    await sign_in(world, provider, "ann", "staff")  # Her vote leaves the group with her.
    assert await bob.decide(run) == 200 and world.marks("ran") == 0
    assert await (await sign_in(world, provider, "di", "sre")).decide(run) == 200
    await api.reaches(run, "COMPLETED")
    assert world.marks("ran") == 1


async def test_an_api_token_does_not_keep_a_group_after_the_session(world, provider):
    api = await world.start(guard=[{"tool": "shell", "action": "ask", "approvers": ["sso:sre"]}])
    await sign_in(world, provider, "ann", "sre")
    made = await api.data("POST", "/api/v1/tokens", {"user": "ann@example.com", "role": "approver"})
    ann = Api(api.http, api.url, made["token"])
    world.model.on("go", mark("ran"), "Done.")
    assert await ann.decide(await api.chat("go")) == 200
    await world.engine.write(lambda work: work.tx.group_members.update({}, confirmed_until=1))
    assert await ann.decide(await api.chat("go")) in (403, 404)


async def test_a_reload_changes_roles_at_once_and_can_end_single_sign_on(world, provider):
    api = await world.start()
    ann = await sign_in(world, provider, "ann", "ops", "staff")
    bob = await sign_in(world, provider, "bob", "staff")
    world.configure(sso=provider.settings | {"members": "staff"})
    await api.data("POST", "/api/v1/settings/reload")
    assert (await roles(world))[ANN] == "member"
    assert not await is_signed_in(ann) and await is_signed_in(bob)
    lines = world.config.read_text().splitlines()
    world.config.write_text("\n".join(line for line in lines if not line.startswith("sso")))
    await api.data("POST", "/api/v1/settings/reload")
    assert not await is_signed_in(bob) and (await sign_in(world, provider, "bob")).status == 404


@pytest.mark.parametrize(
    ("table", "told"),
    [
        ({"sso": {"issuer": "http://id.invalid", "members": "*"}}, "https"),
        ({"sso": {}}, "nobody could sign in"),
        ({"sso": {"admins": "*"}}, "only members"),
        ({"sso": {"members": "*"}, "server": {"public_url": "http://a.invalid"}}, "public_url"),
        ({"guard": [{"tool": "shell", "action": "ask", "approvers": ["sso:a"]}]}, "add \\[sso]"),
    ],
)
def test_settings_that_cannot_work_are_refused(world, table, told):
    if "sso" in table:
        table = table | {"sso": {"issuer": "https://id.invalid", "client_id": "a"} | table["sso"]}
    world.configure(**table)
    with pytest.raises(config.SettingsError, match=told):
        config.load(world.config, {})


async def test_people_shows_the_providers_name_and_leaves_the_role_to_it(world, provider):
    api = await world.start()
    await sign_in(world, provider, "ann", "staff")
    refusal = await api.ask("PUT", f"/api/v1/people/{ANN}/role", {"role": "admin"})
    assert (refusal["code"], await roles(world)) == (409, {ANN: "member"})
    provider.claims["name"] = "Ann Lee"
    async with (await new_browser(world, provider)).request("GET", "/login/sso"):
        assert (await api.data("GET", f"/api/v1/people/{ANN}"))["name"] == "Ann Lee"
