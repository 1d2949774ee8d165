"""Turn what can go wrong in a command into one line and an exit status."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sayso.config import Settings


def say(line: str) -> None:
    print(line, flush=True)


@contextlib.contextmanager
def explained(config: Path | None) -> Iterator["Settings"]:
    """Gives the settings."""
    from sayso.config import load

    with foreseen(config):
        yield load(config)


@contextlib.contextmanager
def foreseen(config: Path | None) -> Iterator[None]:
    """Bad settings end with status 2, other foreseen failures with 1."""
    from sayso.adapters.store.database import UnusableDatabase
    from sayso.config import SettingsError
    from sayso.config.loader import DEFAULT_FILE
    from sayso.datadir import CannotStart
    from sayso.parts.guard import BadRule
    from sayso.runtime.errors import Refused, StoreUnavailable

    try:
        yield
    except SettingsError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except BadRule as error:
        print(f"{config or DEFAULT_FILE}: {error}", file=sys.stderr)
        sys.exit(2)
    except (CannotStart, UnusableDatabase, StoreUnavailable, Refused) as error:
        sys.exit(str(error))
    except BrokenPipeError:
        raise  # The reader left, as `head` does; Typer ends quietly.
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
