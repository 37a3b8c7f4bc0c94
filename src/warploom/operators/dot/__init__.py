"""Dot products."""
