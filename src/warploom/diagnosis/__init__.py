"""Why a kernel is as slow as it is, with no profiler and no special rights."""

from warploom.diagnosis.comparison import Comparison
from warploom.diagnosis.explaining import explain
from warploom.diagnosis.report import Explanation

__all__ = ["Comparison", "Explanation", "explain"]
