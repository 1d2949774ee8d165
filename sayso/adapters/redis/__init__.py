"""The queue and the signal bus on Redis."""

from sayso.adapters.redis.broker import RedisBroker
from sayso.adapters.redis.server import Unusable

__all__ = ["RedisBroker", "Unusable"]
