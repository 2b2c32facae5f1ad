"""Checks that a program left no process behind. Its namespace shows only those of the test."""

import os
import time

import psutil


def left():
    found = [each.info for each in psutil.process_iter(["pid", "cmdline"])]
    own = {os.getpid(), *(each.pid for each in psutil.Process().parents())}
    lines = [" ".join(each["cmdline"] or ()) for each in found if each["pid"] not in own]
    return [
        line
        for line in lines
        if line
        and "spark.deploy.master.Master" not in line
        and "spark.deploy.worker.Worker" not in line
    ]


assert not [line for line in left() if "--head" in line or "/gcs_server " in line], left()
deadline = time.monotonic() + 30  # Spark ends its executors in its own time.
while left():
    assert time.monotonic() < deadline, left()
    time.sleep(0.2)
