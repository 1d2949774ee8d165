"""Reads for clients. Each checks what the person may see."""
