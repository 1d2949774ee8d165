"""Lets commands and `http_request` reach chosen hosts, with credentials that they never see.

`policy` decides about each request, and `upstream` sends it. `proxy` serves one sandboxed command,
and is imported only when a command needs it.
"""
