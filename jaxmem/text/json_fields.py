"""Type-checked access to nested JSON, with errors that name the field."""

from dataclasses import dataclass
from typing import Any

from jaxmem.errors import InputError
from jaxmem.text.tables import SURROGATE_PATTERN

_TYPE_NAMES: dict[type, str] = {str: "text", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class JsonObject:
    """A JSON object and its `location` for error messages. A null value counts as absent."""

    values: Any
    location: str

    def __post_init__(self) -> None:
        if not isinstance(self.values, dict):
            raise InputError(f"{self.location}: expected a JSON object")

    def get_typed[T](self, key: str, expected_type: type[T]) -> T | None:
        value = self.values.get(key)
        if value is not None and not isinstance(value, expected_type):
            raise InputError(f"{self.location}: {key!r} must be {_TYPE_NAMES[expected_type]}")
        if isinstance(value, str) and SURROGATE_PATTERN.search(value):
            raise InputError(f"{self.location}: {key!r} contains an unpaired Unicode surrogate")
        return value

    def get_optional_text(self, key: str) -> str:
        """Return the string unchanged, or "" if it is absent or blank."""
        text = self.get_typed(key, str) or ""
        return text if text.strip() else ""

    def get_required_text(self, key: str) -> str:
        if not (text := self.get_optional_text(key)):
            raise InputError(f"{self.location}: {key!r} is missing or blank")
        return text

    def get_object(self, key: str) -> "JsonObject":
        """Return the object at `key`, or an empty object if it is absent."""
        return JsonObject(self.get_typed(key, dict) or {}, f"{self.location}, {key}")

    def get_object_list(self, key: str) -> list["JsonObject"]:
        return wrap_json_objects(self.get_typed(key, list) or [], f"{self.location}, {key}")


def wrap_json_objects(items: list[Any], location: str) -> list[JsonObject]:
    return [JsonObject(item, f"{location}, row {row_number}") for row_number, item in enumerate(items, 1)]
