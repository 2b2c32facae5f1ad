"""Marks for the tests that an old runtime cannot run."""

import pytest

from tests.support import HAS_PANDAS_2

needs_pandas_2 = pytest.mark.skipif(not HAS_PANDAS_2, reason="pandas 1 lacks this")
