import numpy as np
import pytest

from numpyro_mmd._base.status import Status
from numpyro_mmd._solvers.descent import classify


@pytest.mark.parametrize(
    "remaining, steps_left, status",
    [
        (0.001, 5, Status.CONVERGED),
        (0.002, 0, Status.CONVERGED),
        (0.003, 0, Status.MAX_STEPS),
        (0.04, 5, Status.CONVERGED),
        (0.1, 5, Status.STALLED),
        (0.49, 5, Status.STALLED),
        (np.inf, 5, Status.NOT_FINITE),
        (np.nan, 5, Status.NOT_FINITE),
    ],
)
def test_classify(remaining, steps_left, status):
    assert classify(remaining, 0.002, steps_left).status is status


def test_a_stall_reports_its_distance():
    assert "stalled 0.43 standard errors from" in classify(0.4321, 0.002, 5).advice
