"""OpenTelemetry spans, by the GenAI semantic conventions, over OTLP/HTTP.

A span is made when its spell is over. A run's own span takes its ids from the stored run, so no
span is held open and a restart splits no trace.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision

from sayso.adapters.telemetry.spans import ApprovalSpan, ModelCallSpan, RunSpan, Span, ToolCallSpan
from sayso.runtime.core.records import Run
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import Json, Usage
from sayso.runtime.models.projection import clip
from sayso.runtime.models.router import Models

MAX_TEXT = 16_000  # Of one message. A collector refuses a whole batch that is too large.


class _Exporter(OTLPSpanExporter):
    lost: Callable[[int], object]

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = SpanExportResult.FAILURE
        try:
            result = super().export(spans)
        finally:  # The SDK's thread logs an exception and goes on.
            if result != SpanExportResult.SUCCESS:
                self.lost(len(spans))
        return result


class _Ids(RandomIdGenerator):
    """Gives the next span the ids that were set."""

    trace_id: int
    span_id: int | None

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id or super().generate_span_id()


class Traces:
    def __init__(
        self,
        url: str,
        *,
        headers: Mapping[str, str],
        service: str,
        content: bool,
        providers: Mapping[str, str],
        models: Models,
        secrets: Secrets,
        lost: Callable[[int], object],
    ) -> None:
        """`providers` names each model's provider. `lost` hears of spans that did not arrive."""
        self._content, self._providers = content, providers
        self._models, self._secrets = models, secrets
        self._ids, exporter = _Ids(), _Exporter(url, headers=headers)
        exporter.lost = lost
        resource = Resource.create({"service.name": service, "service.version": version("sayso")})
        # Not the global provider: libraries would add spans of their own, with content in them.
        self._provider = TracerProvider(resource=resource, id_generator=self._ids)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("sayso")

    def close(self) -> None:
        """Send what is left. This blocks."""
        self._provider.shutdown()

    def record(self, spell: Span) -> None:
        match spell:
            case RunSpan():
                self._run(spell)
            case ModelCallSpan():
                self._model(spell)
            case ToolCallSpan():
                self._tool(spell)
            case ApprovalSpan():
                decision = spell.decision
                facts = {"id": decision.id, "kind": decision.kind, "decision": decision.status}
                self._span(spell, "approval", {f"sayso.approval.{k}": v for k, v in facts.items()})

    def _run(self, spell: RunSpan) -> None:
        run, agent = spell.run, spell.agent
        facts: Json = {
            "gen_ai.operation.name": "invoke_agent",
            "sayso.run.status": run.status.value,
            "sayso.channel": run.sender.channel,
        }
        if agent:
            facts["gen_ai.agent.id"], facts["gen_ai.agent.name"] = str(agent.id), agent.name
            facts["gen_ai.provider.name"] = self._providers.get(agent.model or self._models.default)
        if run.status == Status.FAILED:
            facts["error.type"] = "run_failed"
        if self._content:
            facts["gen_ai.input.messages"] = self._said("user", run.content)
            if run.answer:
                answer = self._said("assistant", run.answer, finish_reason="stop")
                facts["gen_ai.output.messages"] = answer
        name = f"invoke_agent {agent.name}" if agent else "invoke_agent"
        self._span(spell, name, facts, error=run.error)

    def _model(self, call: ModelCallSpan) -> None:
        model = self._models.by_name[call.entry].name
        facts: Json = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": self._providers.get(call.entry),
            "gen_ai.request.model": model,
            "gen_ai.response.time_to_first_chunk": call.first_token,
        }
        facts |= _usage(call.usage) if call.error is None else {"error.type": "model_error"}
        self._span(call, f"chat {model}", facts, error=call.error)

    def _tool(self, call: ToolCallSpan) -> None:
        facts: Json = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.call_id,
            "error.type": None if call.ok else "tool_error",
        }
        if self._content:
            if call.arguments is not None:
                facts["gen_ai.tool.call.arguments"] = json.dumps(call.arguments, ensure_ascii=False)
            facts["gen_ai.tool.call.result"] = call.result
        self._span(call, f"execute_tool {call.tool}", facts, error=call.result)

    def _span(self, spell: Span, name: str, facts: Json, error: str | None = None) -> None:
        """An `error` may quote what was said, so it counts as content."""
        run, own = spell.run, isinstance(spell, RunSpan)
        self._ids.trace_id = int(run.trace_id, 16)
        self._ids.span_id = _span_id(run.id) if own else None
        parent = (run.callers[-1].run_id if run.callers else None) if own else run.id
        facts |= {
            "gen_ai.conversation.id": run.session_id,
            "sayso.run.id": run.id,
            "sayso.tenant": run.tenant,
        }
        span = self._tracer.start_span(
            name,
            self._under(parent, run) if parent else Context(),
            trace.SpanKind.CLIENT if isinstance(spell, ModelCallSpan) else trace.SpanKind.INTERNAL,
            {key: value for key, value in facts.items() if value is not None},
            start_time=int(spell.start * 1e9),
        )
        if facts.get("error.type"):
            why = self._text(error) if error and self._content else None
            span.set_status(trace.StatusCode.ERROR, why)
        span.end(int((spell.start + spell.seconds) * 1e9))

    def _under(self, run_id: str, run: Run) -> Context:
        """That run's span, which is yet to be made. It is sampled as its trace's root will be."""
        trace_id = int(run.trace_id, 16)
        sampled = self._provider.sampler.should_sample(Context(), trace_id, "invoke_agent")
        flags = trace.TraceFlags(sampled.decision == Decision.RECORD_AND_SAMPLE)
        parent = trace.SpanContext(trace_id, _span_id(run_id), is_remote=False, trace_flags=flags)
        return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())

    def _said(self, role: str, text: str, **more: str) -> str:
        parts = [{"type": "text", "content": self._text(text)}]
        return json.dumps([{"role": role, "parts": parts, **more}], ensure_ascii=False)

    def _text(self, text: str) -> str:
        return clip(self._secrets.mask(text), MAX_TEXT)


def _span_id(run_id: str) -> int:
    return int(run_id[-16:], 16)  # The random end of it.


def _usage(usage: Usage) -> Json:
    return {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "sayso.cost": usage.cost or None,
    }
