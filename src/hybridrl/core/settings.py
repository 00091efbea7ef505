"""Convert the user's KEY=VALUE settings to validated frozen dataclasses."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from annotated_types import Ge, Gt, Interval

from hybridrl.core.errors import InputError

Count = Annotated[int, Gt(0)]
CountOrZero = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Interval(ge=0, le=1)]  # A fraction or a probability.


def get_setting_names(config_type: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(config_type)]


def validate_setting_names(settings: Iterable[str], known: list[str]) -> None:
    """Raise `InputError`, with a suggestion, for an unknown setting name.

    Args:
        settings: The names that the user gave.
        known: The valid names.
    """
    for name in settings:
        if name not in known:
            suggestions = difflib.get_close_matches(name, known, n=1)
            hint = (
                f"Did you mean '{suggestions[0]}'?"
                if suggestions
                else f"The settings are: {', '.join(known)}."
            )
            raise InputError(f"Unknown setting '{name}'. {hint}")


def build_config[Config](config_type: type[Config], settings: Mapping[str, Any]) -> Config:
    """Build a config, converting and validating each value by its field's annotation.

    Args:
        config_type: A dataclass whose fields all have defaults.
        settings: Values by name. Names that are not fields of `config_type` are ignored.
    """
    values = {name: settings[name] for name in get_setting_names(config_type) if name in settings}
    if not values:
        return config_type()
    import pydantic  # Slow to import, and the defaults need no validation.

    try:
        return pydantic.TypeAdapter(config_type).validate_python(values)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        message = first_error["msg"].replace("a valid tuple", "a list, such as [64,64]")
        name = f" {first_error['loc'][0]}={first_error['input']!r}" if first_error["loc"] else "s"
        raise InputError(f"Bad setting{name}: {message}.") from error
