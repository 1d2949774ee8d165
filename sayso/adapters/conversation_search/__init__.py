"""The full-text index of what was said in conversations, and the tool that searches it."""
