"""A kernel configuration, named by its parameters so that stored ones outlive upgrades."""

from dataclasses import dataclass

Parameter = int | bool | str


@dataclass(frozen=True, slots=True)
class Config:
    """A family and the values of its parameters. A parameter left out takes its default."""

    family: str
    parameters: tuple[tuple[str, Parameter], ...] = ()

    @staticmethod
    def of(family: str, /, **parameters: Parameter) -> "Config":
        return Config(family, tuple(sorted(parameters.items())))

    def as_dict(self) -> dict[str, Parameter]:
        return dict(self.parameters)

    def __str__(self) -> str:
        return f"{self.family}({', '.join(f'{name}={value}' for name, value in self.parameters)})"
