"""The HTTP API, its event streams and the chat page, on Quart."""
