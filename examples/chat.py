"""Stream an answer: `python chat.py "What time is it?"`. It finds its settings as the CLI does."""

import asyncio
import sys

import sayso


async def main(question: str) -> None:
    async with sayso.start() as gateway:
        run = await gateway.send(question)
        shown = ""
        async for event in gateway.events(run.id):
            if event.type == "content_delta":
                text = shown + event.data["delta"]
            elif event.type in ("snapshot", "complete"):  # These hold all the text so far.
                text = event.data["content"]
            else:
                continue
            print(text.removeprefix(shown), end="", flush=True)
            shown = text
        run = await gateway.wait(run.id)
        print("" if run.status == "COMPLETED" else f"{run.status}: {run.error or run.approval_id}")


asyncio.run(main(sys.argv[1]))
