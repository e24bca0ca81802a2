"""The conformance kit: checks that any provider can be put through."""

from ort_host.testing.report import Outcome, Report, Result
from ort_host.testing.suites import check_provider

__all__ = ["Outcome", "Report", "Result", "check_provider"]
