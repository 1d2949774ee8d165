"""Whatever a ledger holds, its request is one that a model accepts."""

from hypothesis import given, settings
from hypothesis import strategies as st

from sayso.runtime.core.records import Entry
from sayso.runtime.core.values import Message, ToolCall
from sayso.runtime.models import projection


def ledger(*lines):
    return [
        Entry(
            tenant="t",
            session_id="s",
            seq=seq,
            run_id=run,
            turn_id=run,
            kind=kind,
            message=message,
            created_at=0,
        )
        for seq, (run, kind, message) in enumerate(lines, 1)
    ]


@st.composite
def ledgers(draw):
    """Runs that interleave, with results that are late, missing or without their call."""
    lines, open_calls = [], []
    text = st.integers(1, 3000).map(lambda length: "x" * length)
    for number in range(draw(st.integers(1, 30))):
        run, step = draw(st.sampled_from("abc")), draw(st.integers(0, 5))
        if step == 0:
            calls = tuple(ToolCall(f"{number}.{n}", "t", {"a": draw(text)}) for n in range(3))
            open_calls += [(run, call.id) for call in calls]
            lines.append((run, "message", Message("assistant", "so", calls)))
        elif step <= 2 and open_calls:
            run, call_id = open_calls.pop(draw(st.integers(0, len(open_calls) - 1)))
            lines.append((run, "message", Message("tool", draw(text), call_id=call_id)))
        else:
            kind = draw(st.sampled_from(["message", "message", "summary", "note"]))
            lines.append((run, kind, Message("user", draw(text))))
    lines.append(("c", "message", Message("user", "the question")))
    return ledger(*lines)[draw(st.integers(0, len(lines) - 1)) :]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(ledgers(), st.integers(6000, 30_000))
def test_calls_stand_directly_before_their_results_within_the_window(entries, window):
    request = projection.project("rules", entries, run_id="c", window=window)
    first, *rest = request.messages
    assert first.role == "system" and rest[-1].content == "the question"
    owed, seen = [], []
    for message in rest:
        if message.role == "tool":
            assert message.call_id == owed.pop(0)
        else:
            assert message.role != "system" and not owed
            owed = [call.id for call in message.calls]
            seen += owed
    assert len(seen) == len(set(seen)) and projection.tokens(request) <= window


def test_a_turns_own_results_are_clipped_when_nothing_else_can_go():
    lines = [("a", "message", Message("user", "go"))]
    for number in map(str, range(6)):
        lines.append(("a", "message", Message("assistant", calls=(ToolCall(number, "t", {}),))))
        lines.append(("a", "message", Message("tool", "x" * 16_000, call_id=number)))
    request = projection.project("rules", ledger(*lines), run_id="a", window=12_000)
    assert len(request.messages) == 14 and 9000 < projection.tokens(request) <= 12_000


def test_the_start_of_a_full_window_seldom_moves():
    lines, starts = [], set()
    for turn in map(str, range(100)):
        lines.append((turn, "message", Message("user", turn.ljust(300))))
        starts.add(
            projection.project("", ledger(*lines), run_id=turn, window=4000).messages[1].content
        )
    assert 2 < len(starts) < 12
