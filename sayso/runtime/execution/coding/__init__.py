"""Runs a coding agent for the `acp` graph. The graph imports these modules at their first use.

`start` admits the agent, `prompts` tells it what is new in the ledger, `calls` judges and records
its calls, and `driver` follows its process until its turn ends.
"""
