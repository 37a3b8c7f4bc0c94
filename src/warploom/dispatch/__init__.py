"""Which configuration serves a problem: tables, the grid and the cost model."""

from warploom.dispatch.cards import gpu_at
from warploom.dispatch.lookup import Choice, Lookup, Model
from warploom.dispatch.serving import (
    choose,
    current,
    first_built,
    on_reload,
    reload,
    serve,
    tuning_folders,
)

__all__ = [
    "Choice",
    "Lookup",
    "Model",
    "choose",
    "current",
    "first_built",
    "gpu_at",
    "on_reload",
    "reload",
    "serve",
    "tuning_folders",
]
