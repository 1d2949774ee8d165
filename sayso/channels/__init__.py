"""Chat platforms: thin adapters around shared code for receiving and sending.

An adapter (`telegram`, `slack` or `discord`, each a `port.Channel`) passes a message to
`inbound/handler.py`, which submits it to the engine or runs it as one of the `commands`.
`outbound/worker.py` takes the reply from the outbox, and the adapter renders it with `markup` and
sends it. `runner.py` connects these parts for one channel.

No code here queries a table. Stored state is reached through `sayso.runtime.chats`.
"""
