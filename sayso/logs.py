"""Log lines: each carries its run's ids, and none carries a secret."""

import logging

from sayso.runtime.secrets import Secrets
from sayso.runtime.worker import current_run


class _Formatter(logging.Formatter):
    def __init__(self, secrets: Secrets) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
        self._secrets = secrets

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record).replace("\n", "\n  ")  # Text cannot pass for a line.
        if run := current_run.get():
            line += (
                f" [runId={run.id} messageId={run.message_id}"
                f" traceId={run.trace_id} sessionId={run.session_id}]"
            )
        return line

    def format(self, record: logging.LogRecord) -> str:
        return self._secrets.mask(super().format(record))  # With its traceback.


def configure(level: str, secrets: Secrets) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(secrets))
    # The libraries' own lines below a warning are whole payloads, people's messages among them.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("sayso").setLevel(level.upper())
    logging.captureWarnings(True)
