"""Read-only queries for the HTTP API, the console and the Python API.

A query takes either the viewer, and returns only what that person may see, or a record that such a
query has returned. `visibility` has the conditions that the queries share.
"""
