"""Logging set-up. Each line carries the ids of its run, and secrets are masked."""

import json
import logging
from datetime import UTC, datetime

from sayso.runtime.core.secrets import Secrets
from sayso.runtime.execution.worker import current_run


def _run_ids(record: logging.LogRecord) -> dict[str, str]:
    if (run := getattr(record, "run", None) or current_run.get()) is None:
        return {}
    return {
        "runId": run.id,
        "messageId": run.message_id,
        "traceId": run.trace_id,
        "sessionId": run.session_id,
    }


class _Formatter(logging.Formatter):
    def __init__(self, secrets: Secrets) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
        self._secrets = secrets

    def formatMessage(self, record: logging.LogRecord) -> str:
        # Indent further lines, so that logged text cannot forge a log line.
        line = super().formatMessage(record).replace("\n", "\n  ")
        if ids := _run_ids(record):
            line += f" [{' '.join(f'{name}={value}' for name, value in ids.items())}]"
        return line

    def format(self, record: logging.LogRecord) -> str:
        return self._secrets.mask(super().format(record))  # This masks the traceback too.


class _JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(self._secrets.mask_json(line) | _run_ids(record))


def announce(text: str) -> None:
    """Log a start-up message at any log level.

    It replaces printing when all output must be JSON.
    """
    logging.getLogger("sayso.start").info(text.strip())


def configure(level: str, secrets: Secrets, log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter((_JsonFormatter if log_format == "json" else _Formatter)(secrets))
    # Below WARNING, libraries log whole payloads, which include people's messages.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("sayso").setLevel(level.upper())
    logging.getLogger("sayso.start").setLevel(logging.INFO)
    logging.captureWarnings(True)
