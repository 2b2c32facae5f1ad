"""Spark's own daemon, run from the installed pyspark.

Spark puts a zip of pyspark's sources first on the path, so every worker spends over a second
compiling them. Where the zip lies inside the installed pyspark, the two are the same code.
"""

import os
import runpy
import sys
from importlib.machinery import PathFinder


def without_archives(path: list[str]) -> list[str]:
    """Return an import path without the archives that the installed pyspark has within it."""
    spec = PathFinder.find_spec("pyspark", [each for each in path if os.path.isdir(each)])
    if spec is None or spec.origin is None:
        return path
    inside = os.path.dirname(os.path.realpath(spec.origin)) + os.sep
    return [each for each in path if not os.path.realpath(each).startswith(inside)]


if __name__ == "__main__":
    sys.path[:] = without_archives(sys.path)
    runpy.run_module("pyspark.daemon", run_name="__main__")
