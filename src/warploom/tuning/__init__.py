"""Timing, searching and reporting."""
