"""An OpenTelemetry collector, which decodes OTLP/HTTP as a real one does."""

from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def plain(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class FakeCollector:
    def __init__(self):
        self.spans, self.raw, self.status = [], b"", 200
        app = web.Application()
        app.router.add_post("/v1/traces", self._take)
        self._server = TestServer(app, host="127.0.0.1")

    async def __aenter__(self):
        await self._server.start_server()
        self.base = str(self._server.make_url("/"))
        self.url = f"{self.base}v1/traces"
        return self

    async def __aexit__(self, *_):
        await self._server.close()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    async def _take(self, request):
        self.headers, body = request.headers, await request.read()
        self.raw += body
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.resource = plain(group.resource.attributes)
            self.spans += [
                SimpleNamespace(
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    start=span.start_time_unix_nano,
                    end=span.end_time_unix_nano,
                    failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    facts=plain(span.attributes),
                )
                for scope in group.scope_spans
                for span in scope.spans
            ]
        return web.Response(status=self.status, content_type="application/x-protobuf")
