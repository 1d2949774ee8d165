"""A strict proxy of RocketMQ 5, on the client's own protocol files.

It keeps the rules that a real proxy has by default. A request that Sayso should never make is
refused, and is also listed in `violations`.
"""

import contextlib
import functools
import hashlib
import hmac
import itertools
import re
import socket
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

# Importing the client in any other way would create its log folder.
from sayso.adapters.rocketmq.internals import grpc, protocol

# isort: split
from rocketmq.grpc_protocol import definition_pb2 as definitions
from rocketmq.grpc_protocol import service_pb2 as service
from rocketmq.grpc_protocol import service_pb2_grpc as stubs

Code = protocol.Code
OK = protocol.Status(code=Code.OK, message="OK")
MIN_POLL, MAX_POLL, MIN_INVISIBLE, MAX_BATCH, MAX_BODY = 5, 20, 10, 32, 4 * 2**20
AUTHORIZATION = re.compile(
    r"MQv2-HMAC-SHA1 Credential=(.*), SignedHeaders=x-mq-date-time, Signature=(\w+)"
)


class Refusal(Exception):
    def __init__(self, code, message):
        self.status = protocol.Status(code=code, message=message)


def unary(response):
    """A call with one answer. As in the protocol, a refusal is a status inside that answer."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, request, context):
            try:
                with self._changed:
                    fields = method(self, request, self._admit(context))
                return response(status=OK, **fields or {})
            except Refusal as refusal:
                return response(status=refusal.status)

        return call

    return decorate


class FakeRocketMq(stubs.MessagingServiceServicer):
    """Its public attributes are the broker's settings, which a test may change at any time."""

    def __init__(self):
        self.topics, self.groups, self.namespace = {"sayso": "NORMAL"}, {"sayso"}, ""
        self.queues = 1
        self.users = {}  # Secrets by access key. Without any, access is not checked.
        self.denied = set()  # "publish" or "subscribe".
        self.throttled = False
        self.metrics_port = None  # Where clients are told to export their metrics.
        self.certificate = None  # A PEM file with a key, for TLS from the next start.
        self.public_port = None  # The port in routes, if clients come through a relay.
        self.violations, self.messages, self.acknowledged = [], [], []
        self.clients = {}  # Each client's settings, by its id.
        self.polls = 0  # How many requests are waiting for a message.
        self._unread, self._invisible = {}, {}  # By topic and group; by receipt handle.
        self._changed, self._numbers, self._server = threading.Condition(), itertools.count(), None

    def __enter__(self):
        # Bound and never listening, this keeps the port from others while the server is down.
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind(("127.0.0.1", 0))
        self.port = self._holder.getsockname()[1]
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._holder.close()

    def settings(self, **more):
        """The `[rocketmq]` table."""
        return {"endpoints": f"127.0.0.1:{self.public_port or self.port}", **more}

    def start(self):
        self._threads = ThreadPoolExecutor(64, "fake-broker")
        self._server = grpc.server(self._threads, options=[("grpc.so_reuseport", 0)])
        stubs.add_MessagingServiceServicer_to_server(self, self._server)
        if self.certificate:
            pem = self.certificate.read_bytes()
            credentials = grpc.ssl_server_credentials([(pem, pem)])
            self._server.add_secure_port(f"127.0.0.1:{self.port}", credentials)
        else:
            self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        self._server.start()

    def stop(self):
        """As a crash would. The messages are on disk, but the clients' settings are forgotten."""
        if server := self._server:
            self._server = None
            server.stop(None).wait()
            self._threads.shutdown()
            self.clients.clear()

    def wipe(self):
        """Lose every message, and each group's position."""
        with self._changed:
            self._unread.clear()
            self._invisible.clear()

    def publish(self, body, tag, topic="sayso"):
        """Store a message from another program."""
        message = definitions.Message(topic={"name": topic}, body=body)
        message.system_properties.MergeFrom(
            definitions.SystemProperties(tag=tag, message_id="0", body_encoding="IDENTITY")
        )
        with self._changed:
            self._store(message)

    @unary(service.QueryRouteResponse)
    def QueryRoute(self, request, _client):
        return {"message_queues": self._route(request)}

    @unary(service.QueryAssignmentResponse)
    def QueryAssignment(self, request, _client):
        self._permit("subscribe")
        self._name(request.group)  # The proxy does not ask the broker whether the group exists.
        return {"assignments": [{"message_queue": queue} for queue in self._route(request)]}

    @unary(service.HeartbeatResponse)
    def Heartbeat(self, _request, client):
        if client not in self.clients:
            raise Refusal(Code.UNRECOGNIZED_CLIENT_TYPE, "This client has sent no settings.")

    @unary(service.NotifyClientTerminationResponse)
    def NotifyClientTermination(self, _request, client):
        self.clients.pop(client, None)

    @unary(service.SendMessageResponse)
    def SendMessage(self, request, _client):
        self._permit("publish")
        if self.throttled:
            raise Refusal(Code.TOO_MANY_REQUESTS, "The broker is busy.")
        self._require(len(request.messages) == 1, Code.BAD_REQUEST, "a batch")
        [message] = request.messages
        properties, kind = message.system_properties, self.topics[self._topic(message.topic)]
        self._require(properties.message_id, Code.ILLEGAL_MESSAGE_ID, "no message id")
        self._require(0 < len(message.body) <= MAX_BODY, Code.BAD_REQUEST, "the body's size")
        self._require("|" not in properties.tag, Code.ILLEGAL_MESSAGE_TAG, "a | in the tag")
        if protocol.MessageType.Name(properties.message_type) != kind:
            raise Refusal(Code.MESSAGE_PROPERTY_CONFLICT_WITH_TYPE, f"The topic's type is {kind}.")
        self._store(message)
        return {"entries": [{"status": OK, "message_id": properties.message_id}]}

    @unary(service.AckMessageResponse)
    def AckMessage(self, request, _client):
        self._permit("subscribe")
        [entry] = request.entries
        if (held := self._invisible.pop(entry.receipt_handle, None)) is None:
            raise Refusal(Code.INVALID_RECEIPT_HANDLE, "The receipt handle has expired.")
        _, reader, message = held
        named = (self._topic(request.topic), self._name(request.group)), entry.message_id
        right = named == (reader, message.system_properties.message_id)
        self._require(right, Code.BAD_REQUEST, "the receipt of another message")
        self.acknowledged.append(message.body)

    def Telemetry(self, requests, context):
        with contextlib.suppress(grpc.RpcError):
            for command in requests:
                settings = command.settings
                try:
                    client = self._admit(context)
                    self._permit("publish" if settings.HasField("publishing") else "subscribe")
                except Refusal as refusal:
                    yield service.TelemetryCommand(status=refusal.status)
                    return
                if settings.HasField("publishing"):
                    settings.publishing.max_body_size = MAX_BODY
                    settings.publishing.validate_message_type = True
                if self.metrics_port:
                    settings.metric.on = True
                    settings.metric.endpoints.CopyFrom(self._endpoints(self.metrics_port))
                self.clients[client] = settings
                yield service.TelemetryCommand(status=OK, settings=settings)

    def ReceiveMessage(self, request, context):
        context.add_callback(self._wake)
        try:
            with self._changed:
                found = self._poll(request, context)
        except Refusal as refusal:
            yield service.ReceiveMessageResponse(status=refusal.status)
            return
        nothing = protocol.Status(code=Code.MESSAGE_NOT_FOUND, message="There is no new message.")
        yield service.ReceiveMessageResponse(status=OK if found else nothing)
        for message in found:
            yield service.ReceiveMessageResponse(message=message)

    def _poll(self, request, context):
        client = self._admit(context)
        self._permit("subscribe")
        if client not in self.clients:
            raise Refusal(Code.INTERNAL_SERVER_ERROR, "This client has sent no settings.")
        reader = self._topic(request.message_queue.topic), self._name(request.group)
        if reader[1] not in self.groups:
            raise Refusal(Code.CONSUMER_GROUP_NOT_FOUND, f"There is no group {reader[1]}.")
        wait, invisible = request.long_polling_timeout.seconds, request.invisible_duration.seconds
        self._require(MIN_POLL <= wait <= MAX_POLL, Code.ILLEGAL_POLLING_TIME, "the polling time")
        self._require(invisible >= MIN_INVISIBLE, Code.ILLEGAL_INVISIBLE_TIME, "the invisible time")
        self._require(0 < request.batch_size <= MAX_BATCH, Code.BAD_REQUEST, "the batch's size")
        tags = {tag.strip() for tag in request.filter_expression.expression.split("||")}
        deadline, found = time.monotonic() + wait, []
        while not found and context.is_active() and (left := deadline - time.monotonic()) > 0:
            while len(found) < request.batch_size and (message := self._next(reader)):
                if tags & {"*", message.system_properties.tag}:
                    found.append(self._lend(message, reader, invisible))
            if not found:
                self.polls += 1
                self._changed.wait(left)
                self.polls -= 1
        return found

    def _next(self, reader):
        for handle, (until, owner, message) in self._invisible.items():
            if owner == reader and until < time.monotonic():
                del self._invisible[handle]
                return message
        # A new group starts at the topic's end. Only the messages of one queue keep their order.
        queues = self._unread.setdefault(reader, {})
        return next((queue.pop(0) for _, queue in sorted(queues.items()) if queue), None)

    def _lend(self, stored, reader, seconds):
        (message := definitions.Message()).CopyFrom(stored)
        properties = message.system_properties
        properties.receipt_handle = f"receipt-{next(self._numbers)}"
        properties.body_digest.type = protocol.DigestType.CRC32
        properties.body_digest.checksum = f"{zlib.crc32(message.body):08X}"
        self._invisible[properties.receipt_handle] = time.monotonic() + seconds, reader, stored
        return message

    def _store(self, message):
        self.messages.append(message)
        for (topic, _), queues in self._unread.items():
            if topic == message.topic.name:
                queues.setdefault(len(self.messages) % self.queues, []).append(message)
        self._changed.notify_all()

    def _route(self, request):
        self._require(request.endpoints.addresses, Code.ILLEGAL_ACCESS_POINT, "no access point")
        broker = {"name": "broker-a", "endpoints": self._endpoints(self.public_port or self.port)}
        shared = {
            "topic": request.topic,
            "broker": broker,
            "permission": "READ_WRITE",
            "accept_message_types": [self.topics[self._topic(request.topic)]],
        }
        return [definitions.MessageQueue(id=number, **shared) for number in range(self.queues)]

    def _admit(self, context):
        """Check a call's headers, and return the client's id."""
        headers = dict(context.invocation_metadata())
        self._require(headers.get("x-mq-client-id"), Code.CLIENT_ID_REQUIRED, "no client id")
        if self.users:
            key, signature = AUTHORIZATION.fullmatch(headers["authorization"]).groups()
            secret, signed = self.users.get(key, "").encode(), headers["x-mq-date-time"].encode()
            if (
                key not in self.users
                or signature != hmac.new(secret, signed, hashlib.sha1).hexdigest()
            ):
                raise Refusal(Code.UNAUTHORIZED, f"The signature of {key} is wrong.")
        return headers["x-mq-client-id"]

    def _permit(self, action):
        if action in self.denied:
            raise Refusal(Code.FORBIDDEN, f"This user may not {action}.")

    def _name(self, resource):
        inside = resource.resource_namespace == self.namespace
        self._require(inside and resource.name, Code.BAD_REQUEST, f"the resource {resource}")
        return resource.name

    def _topic(self, resource):
        if (name := self._name(resource)) not in self.topics:
            raise Refusal(Code.TOPIC_NOT_FOUND, f"There is no route for {name}.")
        return name

    def _require(self, condition, code, what):
        if not condition:
            self.violations.append(what)
            raise Refusal(code, f"Not allowed: {what}.")

    def _wake(self):
        with self._changed:
            self._changed.notify_all()

    @staticmethod
    def _endpoints(port):
        return protocol.Endpoints(scheme="IPv4", addresses=[{"host": "127.0.0.1", "port": port}])
