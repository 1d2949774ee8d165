"""Alibaba Cloud's DashScope, which serves the Qwen models through an OpenAI-compatible API."""
