"""The queue on RocketMQ 5, through Apache's Python client."""

from sayso.adapters.rocketmq.connection import Access
from sayso.adapters.rocketmq.queue import RocketMqQueue

__all__ = ["Access", "RocketMqQueue"]
