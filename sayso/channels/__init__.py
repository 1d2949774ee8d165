"""Chat platforms: thin adapters around shared code for receiving and sending.

An adapter (a `port.Channel`, such as the one in `telegram`) passes a message to
`inbound/handler.py`, which submits it to the engine or runs it as one of the `commands`.
`outbound/worker.py` takes the reply from the outbox, and the adapter renders it with `markup` and
sends it. `runner.py` connects these parts for one channel.

No code here queries a table. Stored state is reached through `sayso.runtime.chats`.
"""
