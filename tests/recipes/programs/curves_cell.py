"""A notebook cell that trains for three epochs and draws the curves after each."""

from orca.learn.metrics import MAE
from tests.support import estimator, regression

# isort: split
import orca._driver.curves

orca._driver.curves._WORK_PER_DRAWING = 0
history = estimator(metrics=MAE()).fit(regression(99), 3, validation_data=0.3)
