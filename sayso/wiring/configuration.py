"""Build the engine's `Configuration` from the settings, at the start and at each reload."""

from collections.abc import Mapping
from functools import partial
from zoneinfo import ZoneInfo

from sayso.adapters.cron import CronCalendar
from sayso.config import Settings
from sayso.runtime.approvals import own_schedules
from sayso.runtime.approvals.guard import Guard
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.limits import Limits
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.models.router import Models
from sayso.runtime.ports.tool import Tool
from sayso.runtime.tools.toolbox import Toolbox
from sayso.runtime.unit_of_work import Configuration
from sayso.wiring.instructions import instructions_reader
from sayso.wiring.people import people
from sayso.wiring.single_sign_on import single_sign_on
from sayso.wiring.workspaces import build_workspaces, snapshots_of


def configuration(
    settings: Settings,
    *,
    secrets: Secrets,
    cipher: Cipher,
    guard: Guard,
    models: Models,
    tools: Toolbox,
    built_in: Mapping[str, Tool],
) -> Configuration:
    """`built_in` holds the tools of these settings, which `tools` has or is about to get."""
    return Configuration(
        limits=Limits(
            **dict(settings.limits),
            approval_timeout=settings.approvals.timeout,
            max_file_bytes=settings.files.max_bytes,
        ),
        secrets=secrets,
        cipher=cipher,
        people=people(settings),
        workspaces=build_workspaces(settings),
        snapshots=snapshots_of(built_in),
        models=models,
        tools=tools,
        calendar=CronCalendar(settings.timezone),
        languages=settings.languages,
        timezone=ZoneInfo(settings.timezone) if settings.timezone else None,
        single_sign_on=single_sign_on(settings),
        read_instructions=instructions_reader(settings),
        check_schedule=partial(own_schedules.check, guard, tools),
    )
