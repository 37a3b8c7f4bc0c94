"""A family's parameters as a dataclass, to and from the `Config` that tables store."""

import dataclasses
from collections.abc import Collection
from typing import Any, TypeVar

from warploom.errors import Error
from warploom.library import Config

Settings = TypeVar("Settings")
POLICIES = ("", "evict_first", "evict_last")  # of L2, for an operand; "" gives no hint


def read_settings(kind: type[Settings], config: Config, **allowed: Collection[Any]) -> Settings:
    """The configuration as a `kind`, whose fields all have defaults.

    A stored configuration may be stale or edited, so each value must be of its default's type,
    and among those that `allowed` lists for it.
    """
    defaults: Any = kind()
    for name, value in config.parameters:
        if name not in defaults.__dataclass_fields__:
            raise Error(f"the {config.family} family has no parameter `{name}`.")
        fits = type(value) is type(getattr(defaults, name))
        if not fits or (name in allowed and value not in allowed[name]):
            raise Error(f"the {config.family} family cannot take {name}={value!r}.")
    return kind(**config.as_dict())


def as_config(family: str, settings: Any) -> Config:
    values = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    return Config.of(family, **{name: value for name, value in values.items() if value != ""})
