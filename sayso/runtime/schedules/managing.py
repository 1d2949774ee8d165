"""List, pause and delete schedules."""

from sayso.runtime.work import Work


def remove_all_of(work: Work, tenant: str, person_id: str) -> int:
    """For a person who is erased or removed. Returns how many."""
    return 0
