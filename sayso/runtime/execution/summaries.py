"""Makes room in a long run, by summarising the earlier turns or the run's own tool calls.

A summary changes the start of the next request, so the provider's cache misses once. By default it
is therefore written as late as possible: when one more result might not fit in the model's window.
"""

from functools import partial

from sayso.runtime.core import provenance
from sayso.runtime.core.records import Run
from sayso.runtime.core.values import Message
from sayso.runtime.execution import model_calls
from sayso.runtime.execution.turn import Turn
from sayso.runtime.history import ledger
from sayso.runtime.models import projection
from sayso.runtime.ports.model import ModelError
from sayso.runtime.unit_of_work import UnitOfWork

SUMMARIZE = (
    "Summarise what the tool calls in this turn did and found. Keep every fact, name and number "
    "that the request needs, and say what is still to do. Call no tool now."
)
# However large the window is, a request is kept below this size, which is 200,000 tokens or fewer.
MAX_REQUEST_BYTES = 600_000
CALL_BYTES = 1000  # Room for a call's arguments, besides its result.


async def needs_room(turn: Turn) -> bool:
    """Whether the run's calls must be summarised before the next model request.

    If earlier turns take more of the window than those calls do, they are compacted instead.
    """
    limits = turn.config.limits
    if limits.summarize_after_characters is not None or turn.model_calls.has_failed_summary:
        return False
    await turn.prepare_for_model()
    window = turn.config.models.window(turn.model) * projection.BYTES_PER_TOKEN
    room = min(window, MAX_REQUEST_BYTES) - await model_calls.fixed_size(turn)
    room -= min(limits.max_result_characters + CALL_BYTES, room // 4)
    calls, earlier, total = _sizes(turn)
    if total > room and earlier > calls:
        try:
            await model_calls.compact_history(turn, everything=True)
        except ModelError:  # The oldest turns are then left out to make room.
            turn.model_calls.has_failed_summary = True
        calls, earlier, total = _sizes(turn)
    # Summarising a few short results would free nothing.
    return total > room and calls > room // 4


async def summarize_calls(turn: Turn) -> bool:
    """Replace the run's calls and results with the model's summary of them, in later requests.

    Returns False if the model gave no summary. The results are then clipped to fit instead.
    """
    try:
        reply = await model_calls.ask_model(turn, tools=(), instruction=SUMMARIZE, stream=False)
    except ModelError:
        reply = Message("assistant")
    if not reply.content:
        turn.model_calls.has_failed_summary = True
        return False
    covered = [entry for entry in turn.entries if ledger.is_summarized_with(entry, turn.run.id)]
    summary = Message(
        "user",
        f"[Your own summary of this turn's tool calls so far. Go on from it.]\n{reply.content}",
        # The covered entries are not read again, so the summary keeps what they had made available.
        links=tuple(sorted(provenance.trusted_links(covered))),
        loaded=tuple(spec.name for spec in turn.offered_tools if turn.tools[spec.name].added),
    )
    turn.write_at_checkpoint(partial(_record, summary))
    turn.entries = [e for e in turn.entries if not ledger.is_summarized_with(e, turn.run.id)]
    return True


def _sizes(turn: Turn) -> tuple[int, int, int]:
    """Return the bytes of the run's own calls, of the earlier turns, and of the whole history."""
    calls = earlier = total = 0
    run_id = turn.run.id
    for entry in projection.apply_summaries(projection.apply_compaction(turn.entries, run_id)):
        size = projection.size(entry.message, with_pictures=False)
        total += size
        if entry.run_id != run_id:
            earlier += size
        elif entry.message.calls or entry.message.call_id:
            calls += size
    return calls, earlier, total


def _record(summary: Message, work: UnitOfWork, run: Run) -> None:
    work.save_entries()
    parent = ledger.last_not_summarized(work.tx, work.lock_session(run.session_id), run.id)
    work.record(run, summary, "summary", parent)
