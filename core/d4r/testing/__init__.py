"""The suite that every backend inherits. It needs pytest."""

import pytest

pytest.register_assert_rewrite(
    "d4r.testing.suite",
    "d4r.testing.effects_suite",
    "d4r.testing.temporal_suite",
    "d4r.testing.stepped_suite",
    "d4r.testing.guard",
)

from d4r.testing.suite import BackendSuite  # noqa: E402

__all__ = ["BackendSuite"]
