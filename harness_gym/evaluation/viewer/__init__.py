"""A report as a page: one HTML file that uses no network, or served on loopback while a run goes on."""

from harness_gym.evaluation.viewer.contents import Contents
from harness_gym.evaluation.viewer.curves import curve_files
from harness_gym.evaluation.viewer.document import single_file

__all__ = ["Contents", "curve_files", "single_file"]
