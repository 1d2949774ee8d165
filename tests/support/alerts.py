"""A webhook as an alerting system uses it, and where its alerts appear in a chat."""

SCHEDULES = "/api/v1/schedules"
PROMPT = "Triage this."


def notification(name, status="firing", summary="It is down", **labels):
    """A body in Alertmanager's format."""
    labels = {"alertname": name} | labels
    alert = {"status": status, "labels": labels, "annotations": {"summary": summary}}
    return {"status": status, "groupKey": f'{{}}:{{alertname="{name}"}}', "alerts": [alert]}


def is_under(im, post, root):
    """Whether a message is in the thread of another. On Telegram it is then a reply to it."""
    if im.opens_threads:
        return post.thread == root.id
    return str(post.wire.get("message_thread_id")) == root.id


class Hook:
    def __init__(self, api, schedule):
        self.api, self.id, self.secret = api, schedule["scheduleId"], schedule["secret"]
        self.path, self.url = schedule["webhookPath"], api.url + schedule["webhookPath"]

    @classmethod
    async def create(cls, api, prompt=PROMPT, **fields):
        body = {"prompt": prompt, "webhook": True} | fields
        return cls(api, await api.data("POST", SCHEDULES, body))

    async def send(self, body):
        """Deliver with the bearer token, and return the run."""
        return await self.api.data("POST", self.path, body, token=self.secret)

    async def finish(self, body):
        return await self.api.reaches(await self.send(body), "COMPLETED")

    async def deliveries(self):
        return await self.api.data("GET", f"{SCHEDULES}/{self.id}/deliveries?limit=200")
