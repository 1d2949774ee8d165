"""Jobs that a platform's acknowledgement waits for."""

import asyncio

import pytest

from sayso.runtime.core.tasks import urgently


@pytest.mark.database("sqlite")  # On PostgreSQL, jobs run side by side.
async def test_urgent_jobs_go_first_in_their_own_order_and_starve_no_other(world):
    await world.start()
    done = []

    def write(name):
        return asyncio.create_task(world.engine.write(lambda work: done.append(name)))

    jobs = [write(f"run {number}") for number in range(20)]
    with urgently():
        jobs += [write(number) for number in range(20)]
    await asyncio.gather(*jobs)

    assert [name for name in done if isinstance(name, int)] == list(range(20))
    assert done.index("run 0") < done.index(19) < done.index("run 5")
