"""Lets several nodes share one PostgreSQL database.

`node` keeps this node's lease and polls for work, and `channels` spreads the channels over the
nodes. `signals` and `shared_hub` pass wake-ups and live events between nodes.
"""
