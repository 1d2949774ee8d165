"""The vocabulary of the runtime: records, values, errors and small helpers."""
