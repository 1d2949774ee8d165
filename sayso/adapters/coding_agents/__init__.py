"""Runs coding agents that speak the Agent Client Protocol (ACP), inside the sandbox.

`agent` is one entry of the settings, `launch` starts it, and `process` is the running agent.
`client` speaks the protocol, and is the only module that needs the `acp` extra. `model_proxy` is
the agent's only way to its model.
"""
