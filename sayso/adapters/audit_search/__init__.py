"""The full-text index of the audit log."""
