"""Retention, erasure, the audit log, the outbox, knowledge and starting, each beside other work."""

import asyncio
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sayso.adapters import stored_secrets
from sayso.adapters.knowledge import index_state, indexer
from sayso.adapters.knowledge.vector_search import VectorSearch
from sayso.datadir import CannotStart
from sayso.runtime.admin import agents, clock_jumps, erasure, last_restore, tokens
from sayso.runtime.approvals import call_audit, notices
from sayso.runtime.audit import chain, reports
from sayso.runtime.chats import outbox
from sayso.runtime.core import clock
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.errors import NotFound, StoreUnavailable
from sayso.runtime.core.records import Document, SentMessage, When
from sayso.runtime.core.values import OPERATOR, Address, Button
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.history import saved_files
from sayso.runtime.ports.store import put_preference
from sayso.runtime.runs import chat_moves, control, decisions, edits, sessions, transcripts
from sayso.runtime.runs.submissions import Submission
from sayso.runtime.schedules import operations
from sayso.wiring import backends
from tests.support.races import (
    ANN,
    CHAT_ADMIN,
    CHAT_MEMBER,
    GROUP,
    MAX,
    both_orders,
    kinds,
    message,
)

DAY = 86_400
BUTTONS = (Button("Approve", "approve:1"),)
MOVED = Address("chat", "supergroup")


def on_tx(job):
    return lambda work: job(work.tx)


def say(words):
    return lambda work: work.audit("vote", MAX, text=words)


def move_group(work):
    chat_moves.move_chat(work, "chat", GROUP.chat, MOVED.chat)


async def idle(races, **fields):
    """An ended run whose session is due for deletion, and a coroutine that deletes it."""
    run = await races.write(message(**fields))
    await races.write(lambda work: control.cancel(work, run.session_id, OPERATOR))
    await races.change("sessions", {"id": run.session_id}, active_at=clock.now() - 2 * DAY)
    return run, races.engine._clean_up._expire_sessions(clock.now() - DAY)


async def verified_log(races):
    log = await races.engine.read_audit(lambda tx: list(reports.entries(tx)))
    assert reports.verify(log)
    return log


@both_orders
async def test_retention_against_a_new_message(races, swapped, caplog):
    old, expire = await idle(races, conversation="c")
    deleted, run = await races.run(expire, message(conversation="c"), swapped=swapped)
    assert deleted != swapped and (run.session_id == old.session_id) == swapped
    assert await races.find("runs", id=run.id)
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


async def test_a_chat_completion_gets_a_new_session_if_retention_deletes_its_own(races):
    old, expire = await idle(races)
    await races.write(lambda work: work.set_idempotency_key("reply/before", old))
    request = transcripts.Transcript(earlier=(), instructions="", before="before", through="after")
    submission = Submission(sender=MAX, agent=1, content="hello")
    _, run = await races.run(
        expire, lambda work: transcripts.submit_transcript(work, request, submission)
    )
    assert kinds(run) == (None,) and run.session_id != old.session_id


@pytest.mark.parametrize("event", ["edit", "move"])
async def test_a_chat_event_is_not_refused_because_retention_deletes_its_session(races, event):
    old, expire = await idle(races, sender=CHAT_MEMBER, address=GROUP)
    edit = partial(edits.unanswered_run, chat=GROUP, message_id="m1", run_id=old.id)
    assert await races.run(expire, edit if event == "edit" else move_group) == (True, None)


async def test_an_erasure_stops_a_new_message_before_it_deletes_its_session(races):
    await races.answered(conversation="c")
    await races.run(message(conversation="c"), races.erase(MAX))
    assert await races.find("runs") == [] and await races.reserved_tokens() == 0


async def test_a_message_that_comes_during_an_erasure_gets_a_new_session(races):
    old = await races.answered(conversation="c")
    delete = on_tx(partial(erasure._delete_turns, "default", MAX.id))
    _, run = await races.run(delete, message(conversation="c"))
    assert [one.id for one in await races.find("sessions")] == [run.session_id] != [old.session_id]


@both_orders
@pytest.mark.parametrize("fields", [{}, {"address": GROUP}], ids=["own session", "group"])
async def test_an_attachment_that_is_saved_during_an_erasure_is_not_kept(races, fields, swapped):
    await races.write(message("first", CHAT_ADMIN, **fields))  # It gives a group its title.
    run = await races.write(message(sender=CHAT_MEMBER, client_message_id="m1", **fields))
    await races.write(lambda work: control.cancel(work, run.session_id, OPERATOR, "m1"))
    area = Workspaces(Path("workspaces")).area("folder", None)
    save = on_tx(
        lambda tx: saved_files.record_attachment(tx, run.session_id, CHAT_MEMBER, area, "a", "0", 1)
    )
    if swapped:
        delete = on_tx(partial(erasure._delete_turns, "default", CHAT_MEMBER.id))
        assert (await races.run(delete, save))[1] is False
    else:
        await races.run(save, races.erase(CHAT_MEMBER))
    assert await races.find("files", discarded=None) == []


async def test_an_act_does_not_wait_for_the_audit_chain(races):
    await races.write(say("one"))
    await races.run(on_tx(chain.link_queued), say("two"))
    assert not races.waited
    assert [entry.text for entry in await verified_log(races)][-2:] == ["one", "two"]


async def test_an_entry_that_commits_after_a_later_one_is_still_linked(races):
    async def say_and_link():
        await races.write(say("quick"))
        await races.write(on_tx(chain.link_queued))

    await races.run(say("slow"), say_and_link())
    assert [entry.text for entry in await verified_log(races)][-2:] == ["quick", "slow"]


async def test_two_nodes_link_each_entry_once(races):
    await races.write(say("one"))
    link = on_tx(chain.link_queued)
    await races.run(link, link, before=r"FROM audit\s")
    assert [entry.text for entry in await verified_log(races)].count("one") == 1


async def test_no_text_is_left_before_the_entry_of_its_erasure(races):
    await races.write(say("early"))
    erase = on_tx(lambda tx: chain.erase_person(tx, "default", MAX.id, OPERATOR.id))
    await races.run(erase, say("late"), before="UPDATE audit")
    last = [(entry.kind, entry.text) for entry in await verified_log(races)][-3:]
    assert last == [("vote", None), ("erasure", None), ("vote", "late")]


async def test_the_chain_holds_every_entry_of_many_writers_linkers_and_erasers(races):
    upkeep = [
        on_tx(chain.link_queued),
        on_tx(lambda tx: chain.erase_person(tx, "default", MAX.id, OPERATOR.id)),
        on_tx(lambda tx: chain.erase_old(tx, "default", clock.now() + 1)),
    ]
    jobs = [job for number in range(60) for job in (say(str(number)), upkeep[number % 3])]
    await asyncio.gather(*map(races.write, jobs))
    assert [entry.kind for entry in await verified_log(races)].count("vote") == 60


@both_orders
@pytest.mark.parametrize("bookkeeping", [outbox.record_sent_parts, outbox.mark_delivered])
async def test_a_card_that_is_replaced_as_it_is_sent_remembers_its_message(
    races, bookkeeping, swapped
):
    await races.write(lambda work: work.post(GROUP, "open", slot="card", buttons=BUTTONS))
    [post] = await races.find("outbox")
    post.shown = (SentMessage("m1", "digest"),)
    await races.run(
        lambda work: work.post(GROUP, "settled", slot="card"),
        partial(bookkeeping, post),
        swapped=swapped,
    )
    [now] = await races.find("outbox")
    assert (now.text, now.status, now.shown) == ("settled", "pending", post.shown)


@both_orders
async def test_an_answer_replaces_a_preview_that_is_stored_at_the_same_time(races, swapped):
    await races.write(lambda work: work.post(GROUP, "", slot="other"))
    [post] = await races.find("outbox")
    preview = replace(post, id=0, slot="run", status="standing", shown=(SentMessage("m1", ""),))
    await races.run(
        lambda work: work.post(GROUP, "answer", slot="run"),
        partial(outbox.record_sent_parts, preview),
        swapped=swapped,
    )
    [now] = await races.find("outbox", slot="run")
    assert (now.text, now.status, now.shown) == ("answer", "pending", preview.shown)


async def test_a_message_that_two_admins_retry_is_queued_once(races):
    await races.write(lambda work: work.post(GROUP, "hello"))
    [post] = await races.find("outbox")
    await races.change("outbox", {"id": post.id}, status="dead")
    retry = partial(races.world.api.code, "POST", f"/api/v1/outbox/{post.id}/retry")
    assert await races.run(retry(), retry(), before=r"outbox.slot = .*FOR UPDATE") == (200, 404)


async def test_a_group_moves_once_if_its_move_is_noticed_twice(races):
    await races.write(message(sender=CHAT_MEMBER, address=GROUP, client_message_id="m1"))
    await races.run(move_group, move_group)
    [run], [session] = await races.find("runs"), await races.find("sessions")
    assert (run.client_message_id, session.conversation) == ("group/m1", MOVED.key)


async def test_a_second_move_does_not_forget_a_card_that_was_sent_after_the_first(races):
    await races.write(lambda work: work.post(GROUP, "open", slot="card", buttons=BUTTONS))

    async def move_and_send():
        await races.write(move_group)
        await races.change(
            "outbox", {"slot": "card"}, shown=(SentMessage("m1", ""),), status="standing"
        )

    await races.run(move_group, move_and_send(), before="UPDATE outbox")
    assert [post.status for post in await races.find("outbox")] == ["standing"]


async def test_a_move_keeps_a_copy_of_a_card_that_is_made_meanwhile(races):
    _, decision = await races.request(sender=CHAT_MEMBER)
    await races.change("decisions", {"id": decision.id}, cards=(GROUP,))
    direct = Address("chat", CHAT_ADMIN.user, private=True)
    await races.run(lambda work: notices.copy_to(work, decision, CHAT_ADMIN, direct), move_group)
    assert (await races.fresh("decisions", decision)).cards == (MOVED, direct)


def document(agent_id=1, name="notes.txt"):
    return Document(tenant="default", agent_id=agent_id, name=name, updated_at=0)


async def written(races, shelf, agent_id=1):
    """A document of one passage that only has to be made current, and the job which does that."""
    begun = await races.write(on_tx(partial(shelf._begin, document(agent_id))))
    await races.write(on_tx(partial(shelf._add, list(indexer._passages(begun, "Some words.")))))
    begun.passages = 1
    return begun, on_tx(partial(shelf._swap, begun, begun))


@pytest.fixture
def shelf(races):
    return indexer.Indexer(races.store, races.node)


async def test_two_uploads_that_begin_together_each_write_their_own_document(races, shelf):
    begin = [on_tx(partial(shelf._begin, document(name=name))) for name in ("a", "b")]
    for begun in await races.run(*begin, before="FROM documents"):
        assert (await races.fresh("documents", begun)).name == begun.name


async def test_the_last_of_two_uploads_of_a_document_wins(races, shelf):
    (_, finish_first), (second, finish_second) = [await written(races, shelf) for _ in range(2)]
    await races.run(finish_first, finish_second)
    assert [one.id for one in await races.find("documents", current=True)] == [second.id]
    assert await races.read(lambda tx: index_state.get_stats(tx, 1)) == (2, 1)


async def test_an_announcement_keeps_the_count_of_an_upload(races, shelf):
    _, finish = await written(races, shelf)
    await races.run(finish, shelf.announce(1))
    assert await races.read(lambda tx: index_state.get_stats(tx, 1)) == (2, 1)


async def test_clearing_away_spares_a_document_that_is_being_made_current(races, shelf):
    begun, finish = await written(races, shelf)
    await races.run(finish, on_tx(partial(shelf._delete_batch, 1)))
    assert await races.find("passages", document_id=begun.id)


async def test_passages_are_not_added_to_a_document_that_is_being_cleared_away(races, shelf):
    begun, _ = await written(races, shelf)
    add = on_tx(partial(shelf._add, list(indexer._passages(begun, "More words."))))
    with pytest.raises(StoreUnavailable, match="lost its lease"):
        await races.run(on_tx(partial(shelf._delete_batch, 1)), add)


async def test_vectors_are_not_kept_for_a_document_that_is_being_removed(races, shelf):
    begun, finish = await written(races, shelf)
    await races.write(finish)
    meaning = VectorSearch(SimpleNamespace(name="model"), 0, races.store)
    keep = partial(meaning._keep, await races.find("passages"), np.ones((1, 4), np.float32))
    await races.run(on_tx(partial(shelf._swap, begun, None)), on_tx(keep))
    assert await races.find("vectors") == []


@both_orders
async def test_no_upload_outlives_its_agent(races, shelf, swapped):
    agent = await races.write(lambda work: agents.create(work, OPERATOR, {"name": "other"}))
    _, finish = await written(races, shelf, agent.id)
    outcomes = await races.run(
        finish, lambda w: agents.delete(w, OPERATOR, agent.id, ()), swapped=swapped
    )
    assert kinds(*outcomes) == (NotFound if swapped else None, None)
    assert await races.find("documents", current=True) == []


async def test_two_first_starts_make_one_first_agent(races):
    races.world.rows("TRUNCATE agents RESTART IDENTITY")
    await races.run(agents.ensure_first, agents.ensure_first)
    assert [agent.id for agent in await races.find("agents")] == [1]


async def test_two_first_starts_with_different_keys_do_not_both_succeed(races):
    await races.write(on_tx(lambda tx: put_preference(tx, stored_secrets.FINGERPRINT, None)))
    settings = SimpleNamespace(data_dir=races.world.data)
    nodes = [(races.config.cipher, races.node.id), (Cipher(), "2")]
    starts = [backends.check_key(settings, races.store, *node) for node in nodes]
    with pytest.raises(CannotStart, match="is not the one"):
        await races.run(*starts, before="SELECT nodes.id")


async def test_two_starts_enter_a_new_policy_once(races):
    enter, before = (
        partial(call_audit.record_policy, settings={"new": 1}),
        await races.audited("policy"),
    )
    await races.run(enter, enter)
    assert len(await races.audited("policy")) == len(before) + 1


async def test_a_start_after_a_restore_does_not_reopen_a_card_that_is_being_decided(races):
    _, decision = await races.request(sender=CHAT_MEMBER)
    await races.write(on_tx(lambda tx: last_restore.save(tx, clock.now(), 0)))
    await races.run(lambda w: decisions.decide(w, decision.id, ANN, "deny"), last_restore._load)
    assert [post.buttons for post in await races.find("outbox")] == [()]
    assert not races.collided


async def test_two_nodes_correct_a_deadline_once_after_a_clock_jump(races):
    _, decision = await races.request()
    now = clock.now()
    ahead = {"created_at": now + 9 * DAY, "expires_at": now + 10 * DAY}
    await races.change("decisions", {"id": decision.id}, **ahead)
    await races.run(*[on_tx(partial(clock_jumps._rewind_deadlines, now))] * 2)
    assert (await races.fresh("decisions", decision)).expires_at == pytest.approx(now + DAY, abs=1)


async def test_correcting_a_clock_jump_does_not_undo_a_revocation(races):
    _, token = await races.write(
        lambda w: tokens.create(w.tx, OPERATOR, "max", "default", "member")
    )
    await races.change("tokens", {"hash": token.hash}, created_at=clock.now() + DAY)
    await races.run(
        lambda work: tokens.withdraw(work.tx, OPERATOR, token.id),
        on_tx(partial(clock_jumps._rewind_deadlines, clock.now())),
    )
    assert [one.expires_at for one in await races.find("tokens", kind="api")] == [0]


async def test_correcting_a_clock_jump_does_not_undo_a_pause(races):
    def schedule_while_ahead(work):
        work.now += DAY
        agent = work.tx.agents.get(id=1)
        session = sessions.create(work, agent, owner=MAX.id, conversation=None, workspace=None)
        operations.create(work, "s1", MAX, "go", When("UTC", at=work.now + 60), session)

    await races.write(schedule_while_ahead)
    rewind = on_tx(partial(clock_jumps._rewind_sessions, clock.now()))
    await races.run(lambda work: operations.pause(work, MAX, "s1"), rewind)
    assert [(one.status, one.next_at) for one in await races.find("schedules")] == [
        ("paused", None)
    ]


async def test_correcting_a_clock_jump_covers_a_message_that_comes_meanwhile(races):
    old = await races.write(message(conversation="c"))
    await races.change("sessions", {"id": old.session_id}, active_at=clock.now() + DAY)
    rewind = on_tx(partial(clock_jumps._rewind_sessions, clock.now()))
    run, _ = await races.run(message(conversation="c"), rewind)
    assert (await races.fresh("runs", run)).position < clock.now()
