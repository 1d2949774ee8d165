"""Imports Apache's RocketMQ client, without the side effects that it has no option to turn off.

Import the client only from here. Every use of its undocumented parts is in this file, so
`pyproject.toml` caps its version, and `tests/adapters/test_rocketmq.py` checks the result.
"""

import logging
import os
import socket
import sys
import threading
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

# The client's own module of this name creates ~/logs/rocketmq_python, and closes the process's
# log handlers. Its replacement logs nothing, because the queue reports each failure itself.
_silent = logging.Logger("rocketmq", logging.CRITICAL + 1)
vars(_silent)["warn"] = _silent.warning  # The client uses this deprecated name.
_log_config = ModuleType("rocketmq.v5.log.log_config")
vars(_log_config)["logger"] = _silent
sys.modules.setdefault(_log_config.__name__, _log_config)
# gRPC would write each failed handshake to stderr, past the format and the masking of the log.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc  # noqa: E402
import rocketmq  # noqa: E402
from rocketmq import grpc_protocol as protocol  # noqa: E402
from rocketmq.v5.client.connection import rpc_channel  # noqa: E402
from rocketmq.v5.exception import ClientException  # noqa: E402
from rocketmq.v5.util import MessagingResultChecker, Misc  # noqa: E402

__all__ = ["ClientException", "Consumer", "Producer", "grpc", "protocol", "rocketmq"]


def _open_directly(open_channel: Any, *arguments: Any) -> Any:
    *others, options = arguments
    return open_channel(*others, [*options, ("grpc.enable_http_proxy", 0)])


# The client connects a socket to a public address to learn its own, which is only a label.
Misc.get_local_ip = staticmethod(socket.gethostname)
# gRPC would follow `https_proxy`. Like PostgreSQL and Redis, the broker is reached directly.
rpc_channel.aio = SimpleNamespace(
    insecure_channel=partial(_open_directly, grpc.aio.insecure_channel),
    secure_channel=partial(_open_directly, grpc.aio.secure_channel),
)


class _Adjustments:
    """What Sayso changes in both kinds of client, and adds to them. Every method blocks."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._registered = threading.Event()

    def start(self: Any, topic: str) -> None:
        """Start the client, or raise the broker's reason. `startup` alone only logs that."""
        self._ask(self.rpc_client.query_topic_route_async, protocol.QueryRouteRequest, topic)
        self.startup()
        # The proxy fails a request for messages that overtakes the client's settings.
        self._registered.wait(self.client_configuration.request_timeout)

    def check_group(self: Any, topic: str) -> None:
        """Raise if this consumer may not read the topic. This takes no message."""
        namespace = self.client_configuration.namespace
        group = protocol.Resource(name=self.consumer_group, resource_namespace=namespace)
        request = partial(protocol.QueryAssignmentRequest, group=group)
        self._ask(self.rpc_client.query_assignment_async, request, topic)

    def stop(self: Any) -> None:
        """Release the client's connections and threads, even if it never started."""
        if self.is_running:
            self.shutdown()
        self.rpc_client.stop()
        if decoder := getattr(self, "_Consumer__message_decode_executor", None):
            decoder.shutdown(wait=False)

    def reset_setting(self, settings: Any) -> None:
        super().reset_setting(settings)  # type: ignore[misc]
        self._registered.set()

    def reset_metric(self, metric: Any) -> None:
        """Ignore the broker's request to export metrics to an address of its choice."""

    def _Client__heartbeat_callback(self, future: Any, endpoints: Any) -> None:
        """Ignore a heartbeat's result. The client would log a traceback for each that fails."""

    def _ask(self: Any, call: Any, request_type: Any, topic: str) -> None:
        settings = self.client_configuration
        request = request_type(
            topic=protocol.Resource(name=topic, resource_namespace=settings.namespace),
            endpoints=settings.rpc_endpoints.endpoints,
        )
        answer = call(settings.rpc_endpoints, request, self.sign(), settings.request_timeout)
        MessagingResultChecker.check(answer.result().status)


class Producer(_Adjustments, rocketmq.Producer):  # type: ignore[misc]
    pass


class Consumer(_Adjustments, rocketmq.SimpleConsumer):  # type: ignore[misc]
    pass
