"""Exports OpenTelemetry spans over OTLP/HTTP, following the GenAI semantic conventions.

Each span is created after it has ended. The ids of a run's span are derived from the stored run, so
no span is held open, and a restart does not split a trace.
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
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import Json, Usage
from sayso.runtime.models.projection import clip
from sayso.runtime.unit_of_work import Configuration

MAX_TEXT = 16_000  # Characters per message. A collector refuses a whole batch that is too large.


class _Exporter(OTLPSpanExporter):
    """An exporter that reports the number of spans that it failed to deliver."""

    lost: Callable[[int], object]

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = SpanExportResult.FAILURE
        try:
            result = super().export(spans)
        finally:  # The export may also raise, which the SDK's thread only logs.
            if result != SpanExportResult.SUCCESS:
                self.lost(len(spans))
        return result


class _PresetIds(RandomIdGenerator):
    """An id generator that returns the ids that were assigned to its attributes."""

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
        config: Configuration,
        lost: Callable[[int], object],
    ) -> None:
        """`lost` receives counts of lost spans."""
        self._content, self._config, self._secrets = content, config, config.secrets
        self._ids, exporter = _PresetIds(), _Exporter(url, headers=headers)
        exporter.lost = lost
        resource = Resource.create({"service.name": service, "service.version": version("sayso")})
        # This is not the global provider, to which libraries would add their own spans with message
        # content in them.
        self._provider = TracerProvider(resource=resource, id_generator=self._ids)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("sayso")

    def close(self) -> None:
        """Send the remaining spans. This call blocks."""
        self._provider.shutdown()

    def record(self, span: Span) -> None:
        match span:
            case RunSpan():
                self._record_run(span)
            case ModelCallSpan():
                self._record_model_call(span)
            case ToolCallSpan():
                self._record_tool_call(span)
            case ApprovalSpan():
                decision = span.decision
                attributes = {"id": decision.id, "kind": decision.kind, "decision": decision.status}
                self._export(
                    span, "approval", {f"sayso.approval.{k}": v for k, v in attributes.items()}
                )

    def _record_run(self, span: RunSpan) -> None:
        run, agent = span.run, span.agent
        attributes: Json = {
            "gen_ai.operation.name": "invoke_agent",
            "sayso.run.status": run.status.value,
            "sayso.channel": run.sender.channel,
        }
        if agent:
            attributes["gen_ai.agent.id"], attributes["gen_ai.agent.name"] = (
                str(agent.id),
                agent.name,
            )
            models = self._config.models
            attributes["gen_ai.provider.name"] = models.providers.get(agent.model or models.default)
        if run.status == Status.FAILED:
            attributes["error.type"] = "run_failed"
        if self._content:
            attributes["gen_ai.input.messages"] = self._messages_json("user", run.content)
            if run.answer:
                answer = self._messages_json("assistant", run.answer, finish_reason="stop")
                attributes["gen_ai.output.messages"] = answer
        name = f"invoke_agent {agent.name}" if agent else "invoke_agent"
        self._export(span, name, attributes, error=run.error)

    def _record_model_call(self, call: ModelCallSpan) -> None:
        models = self._config.models  # A reload may have removed the model during its call.
        model = models.by_name[call.entry].name if call.entry in models.by_name else call.entry
        attributes: Json = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": models.providers.get(call.entry),
            "gen_ai.request.model": model,
            "gen_ai.response.time_to_first_chunk": call.first_token,
        }
        attributes |= _usage(call.usage) if call.error is None else {"error.type": "model_error"}
        self._export(call, f"chat {model}", attributes, error=call.error)

    def _record_tool_call(self, call: ToolCallSpan) -> None:
        attributes: Json = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.call_id,
            "error.type": None if call.ok else "tool_error",
        }
        if self._content:
            if call.arguments is not None:
                attributes["gen_ai.tool.call.arguments"] = json.dumps(
                    call.arguments, ensure_ascii=False
                )
            attributes["gen_ai.tool.call.result"] = call.result
        self._export(call, f"execute_tool {call.tool}", attributes, error=call.result)

    def _export(self, span: Span, name: str, attributes: Json, error: str | None = None) -> None:
        """Export one span. `error` may quote a message, so it is sent only if content is."""
        run, is_run_span = span.run, isinstance(span, RunSpan)
        self._ids.trace_id = int(run.trace_id, 16)
        self._ids.span_id = _span_id(run.id) if is_run_span else None
        parent = (run.callers[-1].run_id if run.callers else None) if is_run_span else run.id
        attributes |= {
            "gen_ai.conversation.id": run.session_id,
            "sayso.run.id": run.id,
            "sayso.tenant": run.tenant,
        }
        otel_span = self._tracer.start_span(
            name,
            self._parent_context(parent, run) if parent else Context(),
            trace.SpanKind.CLIENT if isinstance(span, ModelCallSpan) else trace.SpanKind.INTERNAL,
            {key: value for key, value in attributes.items() if value is not None},
            start_time=int(span.start * 1e9),
        )
        if attributes.get("error.type"):
            why = self._text(error) if error and self._content else None
            otel_span.set_status(trace.StatusCode.ERROR, why)
        otel_span.end(int((span.start + span.seconds) * 1e9))

    def _parent_context(self, run_id: str, run: Run) -> Context:
        """Return a context whose span is that of `run_id`, which has not been exported yet.

        The context gets the same sampling decision as the trace's root span will.
        """
        trace_id = int(run.trace_id, 16)
        sampled = self._provider.sampler.should_sample(Context(), trace_id, "invoke_agent")
        flags = trace.TraceFlags(sampled.decision == Decision.RECORD_AND_SAMPLE)
        parent = trace.SpanContext(trace_id, _span_id(run_id), is_remote=False, trace_flags=flags)
        return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())

    def _messages_json(self, role: str, text: str, **more: str) -> str:
        parts = [{"type": "text", "content": self._text(text)}]
        return json.dumps([{"role": role, "parts": parts, **more}], ensure_ascii=False)

    def _text(self, text: str) -> str:
        return clip(self._secrets.mask(text), MAX_TEXT)


def _span_id(run_id: str) -> int:
    return int(run_id[-16:], 16)  # The end of a run id is its random part.


def _usage(usage: Usage) -> Json:
    return {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "sayso.cost": usage.cost or None,
    }
