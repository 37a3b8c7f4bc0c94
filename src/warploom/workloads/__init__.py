"""Users' workload files, read into distinct problems with their counts."""

from warploom.workloads.bench_command import parse_bench_flags
from warploom.workloads.plain_csv import write_csv
from warploom.workloads.reading import read
from warploom.workloads.workload import Entry, Skipped, TemplateOptions, Workload, merge

__all__ = [
    "Entry",
    "Skipped",
    "TemplateOptions",
    "Workload",
    "merge",
    "parse_bench_flags",
    "read",
    "write_csv",
]
