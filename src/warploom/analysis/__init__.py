"""Exact answers about which iterations touch which elements. The only user of islpy."""

from warploom.analysis.accesses import Access, accesses, inlined
from warploom.analysis.dependences import (
    Collision,
    always,
    apart,
    carried,
    collision,
    conflicting,
    counterexample,
    precedes,
    unmatched,
    unwritten,
)
from warploom.analysis.regions import BoundingBox, box_of
from warploom.analysis.solver import Point, Query, all_of, any_of, earlier

__all__ = [
    "Access", "BoundingBox", "Collision", "Point", "Query", "accesses", "all_of", "always",
    "any_of", "apart", "box_of", "carried", "collision", "conflicting", "counterexample", "earlier",
    "inlined", "precedes", "unmatched", "unwritten",
]  # fmt: skip
