"""The HTTP API, its event streams, the chat page and the console, built on Quart."""
