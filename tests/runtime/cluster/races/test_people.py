"""Two transactions that let people in, remove them, link them or sign them in."""

from dataclasses import replace

import pytest

from sayso.channels.inbound.access_gate import AccessGate
from sayso.channels.port import Incoming
from sayso.runtime.admin import erasure, membership, pairing, tokens
from sayso.runtime.core.errors import Forbidden, NotFound
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import OPERATOR, Address, Person
from sayso.runtime.execution import worker
from sayso.runtime.execution.claim import claim
from sayso.runtime.people import identity
from tests.fakes.model import call
from tests.support.races import ANN, BOB, CAT, CHAT_ADMIN, MAX, both_orders, kinds, message

STRANGER = Person("chat", "99", "Sam")
ADMINS = [replace(person, role="admin") for person in (ANN, BOB)]


def remove(person, by=OPERATOR):
    return lambda work: membership.remove(work, by, person.id)


def link(one, other):
    return lambda work: membership.link(work, OPERATOR, one.id, other.id)


def make_token(person, by=OPERATOR):
    return lambda work: tokens.create(work.tx, by, person.user, person.tenant, person.role)[1]


def issue_link(person):
    return lambda work: tokens.issue(work.tx, person, "link")


def sign_in(secret):
    return lambda work: tokens.sign_in(work.tx, secret)


def offer_link(person):
    return lambda work: membership.offer_link(work, person)


def take_link(person, code):
    return lambda work: membership.take_link(work, person, code)


def direct(person):
    return Address(person.channel, person.user, private=True)


def ask_to_pair(person):
    return lambda work: pairing.request(work, person, direct(person))


def settle(request, *, accept):
    return lambda work: pairing.settle(work, CHAT_ADMIN, request.code, accept=accept)


async def pairing_request(races):
    await races.write(ask_to_pair(STRANGER))
    [request] = await races.find("pairings")
    return request


async def roles(races):
    return {f"{m.channel}:{m.user}": m.role for m in await races.find("members")}


async def accounts(races, person):
    return set(await races.read(lambda tx: identity.accounts(tx, "default", person.id)))


@both_orders
async def test_a_message_that_meets_its_senders_removal_is_never_answered(races, swapped):
    run, _ = await races.run(message(), remove(MAX), swapped=swapped)
    await races.work_off()
    assert (await races.fresh("runs", run)).status == Status.FAILED
    assert races.world.model.requests == [] and await races.reserved_tokens() == 0


async def test_a_run_that_a_removal_could_not_see_starts_no_call(races):

    races.world.model.on("go", call("remember", fact="Coffee."), "done")

    async def accept_and_claim():
        run = await races.write(message("go"))
        return await races.write(lambda work: claim(work, run.session_id)[0])

    _, claimed = await races.run(remove(MAX), accept_and_claim())
    await worker._execute(races, claimed)
    assert "no longer has access" in (await races.fresh("runs", claimed.run)).error
    assert await races.find("facts") == []


async def test_two_admins_cannot_remove_each_other(races):
    ann, bob = ADMINS
    assert kinds(*await races.run(remove(bob, ann), remove(ann, bob))) == (None, Forbidden)
    assert await roles(races) == {bob.id: "removed"}


async def test_an_admin_who_is_being_removed_cannot_let_themselves_back_in(races):
    ann = ADMINS[0]
    assert kinds(*await races.run(remove(ann), make_token(ann, by=ann))) == (None, Forbidden)
    assert await roles(races) == {ann.id: "removed"}


@both_orders
async def test_a_new_token_against_a_removal(races, swapped):
    await races.run(make_token(MAX), remove(MAX), swapped=swapped)
    [token] = await races.find("tokens", person_id=MAX.id)
    assert (token.expires_at > 0) == swapped
    assert await roles(races) == ({} if swapped else {MAX.id: "removed"})


@both_orders
@pytest.mark.parametrize("ending", ["revocation", "removal", "erasure"])
async def test_no_sign_in_outlives_the_end_of_access(races, ending, swapped):
    token = await races.write(make_token(MAX))
    secret = await races.write(issue_link(MAX))
    end_access = {
        "revocation": lambda work: tokens.withdraw(work.tx, OPERATOR, token.id),
        "removal": remove(MAX),
        "erasure": lambda work: erasure._delete_rest("default", MAX.id, OPERATOR.id, work.tx),
    }[ending]
    cookie, _ = await races.run(sign_in(secret), end_access, swapped=swapped)
    assert (cookie is None) == swapped
    assert await races.find("tokens", kind="browser") == []


@both_orders
async def test_no_sign_in_link_outlives_a_revocation(races, swapped):
    token = await races.write(make_token(MAX))
    issued, _ = await races.run(
        issue_link(MAX), lambda w: tokens.withdraw(w.tx, OPERATOR, token.id), swapped=swapped
    )
    assert kinds(issued) == (Forbidden if swapped else None,)
    assert await races.find("tokens", person_id=MAX.id, kind="link") == []


async def test_no_sign_in_outlives_a_change_of_the_admin_token(races):
    secret = await races.write(issue_link(OPERATOR))
    await races.run(sign_in(secret), lambda work: tokens.record_admin_token(work.tx, "another"))
    assert await races.find("tokens", kind="browser") == []


async def test_a_link_signs_in_once(races):
    secret = await races.write(issue_link(MAX))
    first, second = await races.run(sign_in(secret), sign_in(secret))
    assert first and second is None


async def test_two_links_that_share_an_account_make_one_person(races):
    await races.write(link(ANN, BOB))
    await races.run(link(BOB, CAT), link(ANN, MAX))
    assert await accounts(races, ANN) == {ANN.id, BOB.id, CAT.id, MAX.id}
    assert not races.collided


async def test_accounts_never_look_unlinked_while_another_is_linked(races):
    await races.write(link(ANN, BOB))
    seen, _ = await races.run(
        lambda work: identity.accounts(work.tx, "default", ANN.id),
        link(BOB, CAT),
        before="SELECT DISTINCT accounts",
    )
    assert BOB.id in seen


async def test_a_removal_covers_an_account_that_is_being_linked(races):
    code = await races.write(offer_link(ANN))
    _, removed = await races.run(take_link(BOB, code), remove(ANN))
    assert set(removed) == {ANN.id, BOB.id}


async def test_someone_who_is_being_removed_cannot_link_an_account(races):
    code = await races.write(offer_link(ANN))
    assert kinds(*await races.run(remove(BOB), take_link(BOB, code))) == (None, Forbidden)
    assert await accounts(races, ANN) == {ANN.id}


async def test_a_join_code_is_used_once(races):
    code = await races.write(offer_link(ANN))
    assert kinds(*await races.run(take_link(BOB, code), take_link(CAT, code))) == (None, NotFound)
    assert await accounts(races, ANN) == {ANN.id, BOB.id}


async def test_a_wrong_join_code_waits_for_no_lock(races):
    _, refused = await races.run(link(ANN, BOB), take_link(CAT, "wrong"))
    assert kinds(refused) == (NotFound,) and not races.waited


async def test_a_person_has_one_join_code(races):
    await races.run(offer_link(ANN), offer_link(ANN))
    assert len(await races.find("tokens", kind="join")) == 1


async def test_a_link_does_not_bring_back_an_erased_account(races):
    await races.write(link(ANN, BOB))
    await races.run(link(BOB, CAT), races.erase(ANN))
    assert await accounts(races, BOB) == {BOB.id, CAT.id}


async def test_a_stranger_who_asks_twice_gets_one_code(races):
    first, second = await races.run(ask_to_pair(STRANGER), ask_to_pair(STRANGER))
    assert first == second and len(await races.find("pairings")) == 1


async def test_two_strangers_do_not_both_get_the_last_open_request(races, monkeypatch):
    monkeypatch.setattr(pairing, "MAX_OPEN", 1)
    _, told = await races.run(ask_to_pair(STRANGER), ask_to_pair(replace(STRANGER, user="98")))
    assert "Too many" in told and len(await races.find("pairings")) == 1


@both_orders
async def test_accepting_a_pairing_against_refusing_it(races, swapped):
    request = await pairing_request(races)
    acts = settle(request, accept=True), settle(request, accept=False)
    outcomes = await races.run(*acts, swapped=swapped)
    assert kinds(*outcomes) == ((NotFound, None) if swapped else (None, NotFound))
    assert await roles(races) == ({} if swapped else {STRANGER.id: "member"})


@both_orders
@pytest.mark.parametrize("how", ["by its code", "by its person", "withdrawn"])
async def test_closing_a_pairing_against_its_expiry(races, how, swapped):
    request = await pairing_request(races)

    def expire(work):
        work.now = request.expires_at + 1
        pairing.expire(work, request.code)

    close, outcome = {
        "by its code": (settle(request, accept=True), "Let in"),
        "by its person": (lambda work: pairing.let_in(work, CHAT_ADMIN, STRANGER.id), "Let in"),
        "withdrawn": (lambda work: pairing.withdraw(work, "default", STRANGER.id), "Withdrawn"),
    }[how]
    closed, _ = await races.run(close, expire, swapped=swapped)
    assert kinds(closed) == (NotFound if swapped and how == "by its code" else None,)
    [card] = await races.find("outbox", slot=f"pairing-{request.code}.0")
    assert ("Expired" if swapped else outcome) in card.text


async def test_an_old_pairing_code_does_not_undo_a_removal(races):
    request = await pairing_request(races)
    outcomes = await races.run(remove(STRANGER), settle(request, accept=True))
    assert kinds(*outcomes) == (None, NotFound)
    assert await roles(races) == {STRANGER.id: "removed"}


async def test_two_claims_make_one_admin(races):
    access_gate = AccessGate("unclaimed", races.config)

    def claim_admin(user):
        person = Person("unclaimed", user, user)
        incoming = Incoming("1", direct(person), user, user, "the code", 0, True)
        return lambda work: access_gate.make_admin(person, incoming, work)

    await races.run(claim_admin("7"), claim_admin("8"))
    assert await roles(races) == {"unclaimed:7": "admin"}
