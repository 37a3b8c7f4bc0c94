"""Prints a lowered program as CUDA C++ that needs no header."""

from warploom.codegen.kernel import emit

__all__ = ["emit"]
