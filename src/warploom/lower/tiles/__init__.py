"""Lowers tile expressions: chooses their layouts, and writes out their copies and reductions."""
