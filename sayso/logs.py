"""Log lines: each carries its run's ids, and none carries a secret."""

import json
import logging
from datetime import UTC, datetime

from sayso.runtime.core.secrets import Secrets
from sayso.runtime.execution.worker import current_run


def _ids(record: logging.LogRecord) -> dict[str, str]:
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
        line = super().formatMessage(record).replace("\n", "\n  ")  # Text cannot pass for a line.
        if ids := _ids(record):
            line += f" [{' '.join(f'{name}={value}' for name, value in ids.items())}]"
        return line

    def format(self, record: logging.LogRecord) -> str:
        return self._secrets.mask(super().format(record))  # With its traceback.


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
        return json.dumps(self._secrets.mask_json(line) | _ids(record))


def announce(text: str) -> None:
    """What the start would print, as a log line at any level, so that all output is JSON."""
    logging.getLogger("sayso.start").info(text.strip())


def configure(level: str, secrets: Secrets, form: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter((_JsonFormatter if form == "json" else _Formatter)(secrets))
    # The libraries' own lines below a warning are whole payloads, people's messages among them.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("sayso").setLevel(level.upper())
    logging.getLogger("sayso.start").setLevel(logging.INFO)
    logging.captureWarnings(True)
