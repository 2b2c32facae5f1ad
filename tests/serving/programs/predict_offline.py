"""Prints the predictions of the named exports, without Spark, Ray, Java or a network."""

import importlib.util
import json
import shutil
import sys

assert not any(map(importlib.util.find_spec, ["pyspark", "ray", "torchmetrics", "tests"]))
assert shutil.which("java") is None


def offline(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments


sys.addaudithook(offline)
import orca  # noqa: E402

print(
    json.dumps(
        {
            name: list(map(orca.load_model(name).predict, json.load(open(f"{name}.json"))))  # noqa: SIM115
            for name in sys.argv[1:]
        }
    )
)
