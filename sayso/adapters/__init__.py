"""Implementations of the runtime's ports: stores, queues, models, tools and more."""
