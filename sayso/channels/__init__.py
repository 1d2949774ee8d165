"""Chat platforms: thin adapters around one shared way in and one way out.

A message goes from an adapter (`telegram`, `slack` or `discord`, each a `port.Channel`) to
`inbound/intake.py`, which stores it or obeys it as one of the `commands`. The reply goes from
`outbound/courier.py`, through `markup`, back to the adapter. `link.py` joins them all.
"""
