"""The field types that settings are built from. They accept values as people really type them."""

import contextlib
import difflib
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    SecretStr,
    TypeAdapter,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from sayso.runtime.core.i18n import LANGUAGES

SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|KEY$|CREDENTIAL$", re.IGNORECASE)
_HOW_TO_REFER = "Sayso replaces ${NAME} only in the settings file and in .env"
DURATION = {"type": "string", "pattern": r"^\d+(\.\d+)? *(ms|s|m|h|d)$"}
# Matches a variable or command substitution that a shell or template was meant to replace.
_UNEXPANDED = re.compile(
    r"\$\{[A-Z_].*\}|\A(\$\{.*\}|\$[A-Z_][A-Z0-9_]*|\$\(.*\)|`.*`|%\w+%|\{\{.*\}\})\Z"
)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def duration(value: object) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *(ms|s|m|h|d)", str(value).strip().lower())
    if not found or not float(found[1]):
        raise ValueError(f'{value!r} is not a duration. Write it like "90s", "30m", "24h" or "7d"')
    return float(found[1]) * _SECONDS[found[2]]


def _parse_path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError("give a path, in quotes")
    context = info.context or {}
    path = Path(context.get("folder", Path.cwd()), Path(str(value).strip()).expanduser())
    if any(map(_UNEXPANDED.search, Path(str(value).strip()).parts)) and not path.exists():
        raise ValueError(f"{value} holds a variable that was not replaced. {_HOW_TO_REFER}")
    if sources := context.get("sources"):
        sources.named_paths.append(path)
    return path.resolve()


def _require_existing(path: Path) -> Path:
    if not path.exists():
        raise ValueError(f"{path} does not exist. Create it, or correct the path")
    return path


def _require_folder(path: Path) -> Path:
    if not _require_existing(path).is_dir():
        raise ValueError(f"{path} is not a folder")
    return path


def _parse_text(value: object) -> object:
    """Convert a number to text too, because people write ids without quotes."""
    return str(value).strip() if type(value) in (int, str) else value


def _check_secret(value: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", value.get_secret_value()):
        raise ValueError("it is empty, or holds a space or an unusual character. Copy it again")
    if _UNEXPANDED.search(value.get_secret_value()):
        raise ValueError(f"it holds a variable's name in place of its value. {_HOW_TO_REFER}")
    return value


def _check_header_value(value: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[ -~]+", value.get_secret_value()):
        raise ValueError("it is empty, or holds an unusual character. Copy it again")
    for word in value.get_secret_value().split():
        _check_secret(SecretStr(word))
    return value


def _parse_words(value: object) -> object:
    """Read a command's words, from a list or with quotes, as the guard sees them in a command."""
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    words = shlex.split(value)
    if words and words[0].endswith(","):
        raise ValueError('put only spaces between the words, as in "kubectl delete"')
    return " ".join(words)


def _refuse_months(value: object) -> object:
    if str(value).strip().endswith("M"):
        raise ValueError(f'{value!r} could mean minutes or months. Write it like "30m" or "180d"')
    return value


def _check_url(value: str) -> str:
    try:
        TypeAdapter(HttpUrl).validate_python(re.sub("^ws", "http", value))
    except ValueError:
        raise ValueError('it is not an address. Write it like "http://127.0.0.1:8000/v1"') from None
    return value


def _parse_origin(value: str) -> str:
    """Return an origin as a browser writes it: in lower case, and without a default port."""
    if re.fullmatch(r"https?://[^/?#@*\s]+/?", value, re.IGNORECASE):
        with contextlib.suppress(ValueError):
            return str(TypeAdapter(HttpUrl).validate_python(value)).removesuffix("/")
    raise ValueError(
        f'{value!r} is not an origin. Write it like "https://chat.example.com", with no path or *'
    )


def _check_zone(value: str) -> str:
    try:
        ZoneInfo(value)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f'{value!r} is not a time zone. Name one like "Europe/Berlin"') from None
    return value


def _parse_off(value: object) -> object:
    return None if value is False or str(value).strip().lower() == "off" else value


def _parse_language(value: object) -> str:
    code, _, variant = str(value).strip().lower().replace("_", "-").partition("-")
    if code not in LANGUAGES or not re.fullmatch(r"[a-z\d.-]*", variant):
        raise ValueError(f"Sayso does not speak {value!r}. Choose from: {', '.join(LANGUAGES)}")
    return code


Language = Annotated[
    str,
    BeforeValidator(_parse_language),
    WithJsonSchema({"type": "string", "examples": [*LANGUAGES]}),
]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Off = BeforeValidator(_parse_off)
Duration = Annotated[float, BeforeValidator(duration), WithJsonSchema(DURATION)]
LongDuration = Annotated[Duration, BeforeValidator(_refuse_months)]
Location = Annotated[Path, BeforeValidator(_parse_path)]
Existing = Annotated[Location, AfterValidator(_require_existing)]
Folder = Annotated[Location, AfterValidator(_require_folder)]
Text = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(_parse_text),
    WithJsonSchema({"type": ["string", "integer"]}),
]
Secret = Annotated[SecretStr, BeforeValidator(_parse_text), AfterValidator(_check_secret)]
HeaderValue = Annotated[
    SecretStr, BeforeValidator(_parse_text), AfterValidator(_check_header_value)
]
Words = Annotated[Text, BeforeValidator(_parse_words, list[str] | Text)]
Url = Annotated[Text, AfterValidator(_check_url)]
Origin = Annotated[Text, AfterValidator(_parse_origin)]
Zone = Annotated[Text, AfterValidator(_check_zone)]
Count = Annotated[int, Field(ge=1, le=10**12)]
OneOrMore = Annotated[
    list[Text],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value], list[Text] | Text),
]


class UnknownKey(ValueError):
    def __init__(self, key: str, known: list[str], *, elsewhere: bool = True) -> None:
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The keys here are: {', '.join(known)}."
        super().__init__(f"unknown key. {hint}")
        self.key = key
        self.elsewhere = elsewhere  # Whether the key may belong in another table.


class Table(BaseModel):
    """The base class of every settings table. Keys ignore case, and an unknown key is an error."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        known: dict[str, Any] = {}
        for key, value in table.items():
            if (name := normalize_key(key)) not in cls.model_fields:
                raise UnknownKey(key, list(cls.model_fields))
            if name in known:
                raise ValueError(f"{name} is given twice. Keep one")
            known[name] = value
        return known

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_boolean_as_number(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if type(value := validate(given)) in (int, float) and isinstance(given, bool):
            raise ValueError("give a number, not true or false")
        return value


def normalize_key(key: str) -> str:
    return key.strip().lower()


def split_table(
    table: dict[str, Any],
    shared_keys: Collection[str],
    option_keys: Collection[str],
    *,
    elsewhere: bool = True,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a channel's or a model's table into its shared keys and the options of its type."""
    known = [*shared_keys, *option_keys]
    for key in table:
        if normalize_key(key) not in known:
            raise UnknownKey(key, known, elsewhere=elsewhere)
    shared = {key: value for key, value in table.items() if normalize_key(key) in shared_keys}
    return shared, {key: value for key, value in table.items() if key not in shared}


def reveal(secret: SecretStr | None) -> str:
    """A secret's value, or "" if it is not set."""
    return secret.get_secret_value() if secret else ""


def secrets_in(value: object) -> Iterator[str]:
    """The value of every `SecretStr` inside a model or a collection."""
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, BaseModel):
        yield from secrets_in(vars(value))
    elif isinstance(value, Mapping):
        yield from secrets_in(list(value.values()))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from secrets_in(item)
