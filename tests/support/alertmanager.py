"""A real Alertmanager on loopback, which sends its notifications to one of Sayso's webhooks."""

import json
import signal
from datetime import UTC, datetime

from tests.support.servers import Server, program


class Alertmanager(Server):
    abrupt = signal.SIGKILL

    def __init__(self, url, secret):
        self._url, self._secret = url, secret

    async def fire(self, http, name, summary, *, resolved=False, **labels):
        """Tell it of an alert, as Prometheus would."""
        alert = {"labels": {"alertname": name} | labels, "annotations": {"summary": summary}}
        if resolved:
            alert["endsAt"] = datetime.now(UTC).isoformat()
        url = f"http://127.0.0.1:{self.port}/api/v2/alerts"
        async with http.post(url, json=[alert]) as response:
            assert response.status == 200, await response.text()

    def _set_up(self):
        (self.folder / "secret").write_text(self._secret + "\n")
        receiver = {
            "url": self._url,
            "send_resolved": True,
            "max_alerts": 100,
            "http_config": {"authorization": {"credentials_file": str(self.folder / "secret")}},
        }
        route = {"receiver": "sayso", "group_by": ["alertname"]}
        settings = {
            "route": route | {"group_wait": "0s", "group_interval": "1s"},
            "receivers": [{"name": "sayso", "webhook_configs": [receiver]}],
        }
        (self.folder / "alertmanager.yml").write_text(json.dumps(settings))  # JSON is YAML too.

    def _command(self):
        return [
            program("prometheus-alertmanager"),
            "--config.file=alertmanager.yml",
            "--storage.path=data",
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--cluster.listen-address=",  # Otherwise it listens on every interface.
        ]
