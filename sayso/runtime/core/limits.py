"""The engine's limits. Each is a key of the `[limits]` settings. Durations are in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    max_concurrent_runs: int = 256
    max_coding_agents: int = 4  # Live processes on one node. Further runs wait.
    max_waiting_sessions: int = 10_000  # Sessions that wait for a worker. Further messages fail.
    max_queued_per_session: int = 32
    max_schedules_per_user: int = 100
    alert_runs_per_minute: int = 10  # For each webhook or trigger. Further deliveries share runs.
    max_message_characters: int = 200_000
    max_file_bytes: int = 25 * 2**20  # This one comes from the `[files]` settings.
    max_result_characters: int = 16_000
    summarize_after_results: int = 100
    summarize_after_characters: int | None = None  # None: when the model's window is nearly full.
    messages_per_minute: int | None = 1200  # For each person.
    daily_tokens_per_user: int | None = 10_000_000
    daily_tokens_per_agent: int | None = 100_000_000
    daily_tokens_per_tenant: int | None = 250_000_000
    daily_cost_per_user: float | None = 20  # In the currency of the models' prices.
    daily_cost_per_agent: float | None = 200
    daily_cost_per_tenant: float | None = 500
    max_turns_per_session: int | None = None
    session_idle: float | None = None
    retention: float | None = None
    channel_wait: float = 60  # How long a run waits for a channel that is no longer configured.
    approval_timeout: float = 24 * 3600
