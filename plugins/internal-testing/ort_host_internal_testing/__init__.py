"""A provider for testing partitioning, and a simulated device for testing copies."""

from ort_host_internal_testing.provider import InternalTestingExecutionProvider

__all__ = ["InternalTestingExecutionProvider"]
