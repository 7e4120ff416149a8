"""`nybble doctor`: the settings that nybble would use, a predicted rate, and causes of slowness."""

from nybble.measure.doctor.examination import examine
from nybble.measure.doctor.report import write_report

__all__ = ["examine", "write_report"]
