"""The routes of the HTTP API, with one module for each tag of the OpenAPI document.

Their paths and schemas are public, and `docs/api.md` lists them. A route's docstring is its OpenAPI
description, and its function name becomes the `operationId`.
"""
