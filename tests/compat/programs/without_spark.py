"""Uses each style of trainer in a process that cannot import pyspark."""

import sys

sys.modules["pyspark"] = None
from tests.compat.test_raysgd import CLASSES, STYLES, class_data, zoo  # noqa: E402

print([bool(make(1).train()) for make in STYLES.values()])
print(len(zoo.PyTorchRayEstimatorWrapper(**CLASSES).predict(class_data)))
