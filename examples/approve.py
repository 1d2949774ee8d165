"""A tool of your own, which runs only if you say so: `python approve.py "Refund order 1042"`."""

import asyncio
import sys

import sayso


@sayso.tool
async def refund(order: int, context: sayso.ToolContext) -> str:
    """Refund an order in full."""
    print(f"Refunding order {order} for {context.person.name}.")
    return "Refunded."


async def main(request: str) -> None:
    async with sayso.start({"data_dir": "shop-data"}, tools=[refund]) as gateway:
        run = await gateway.send(request, user="pat")
        while (run := await gateway.wait(run.id)).approval_id:
            for asked in await gateway.approvals():
                reply = await asyncio.to_thread(input, f"{asked.tool}({asked.arguments})? [y/n] ")
                await gateway.decide(asked.id, "approve" if reply == "y" else "deny")
        print(run.answer or run.error)


asyncio.run(main(sys.argv[1]))
