import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.common import linear, linear_data
from benchmarks.multilevel import MODELS, simulate
from tests.helpers import fit


@pytest.fixture(scope="module")
def reference():
    return fit(linear, *(a.astype(np.float32) for a in linear_data(2000, 0.1)))


def reports(*argument_lists):
    command, root = [sys.executable, "-m", "tests.sharded_fit"], Path(__file__).parent.parent
    env = os.environ | {"PJRT_NPROC": "4"}  # Each device needs a thread.
    processes = [
        subprocess.Popen(command + arguments, cwd=root, env=env, stdout=subprocess.PIPE, text=True)
        for arguments in argument_lists
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def assert_matches(report, reference, devices):
    assert report["shards"] == [devices]
    assert report["steady"] is None
    np.testing.assert_allclose(report["beta"], reference.params["beta"], atol=1e-4)
    np.testing.assert_allclose(report["weights"], reference.weights, atol=1e-3)


def test_rows_and_replicates_over_two_devices(reference):
    (report,) = reports([])
    assert_matches(report, reference, devices=2)
    assert "same thing on every call" in report["unsteady"]
    np.testing.assert_allclose(report["spread"], reference.std_errors["beta"], rtol=0.25)


def test_two_processes_on_loopback(reference):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    X, group, y, _ = simulate("Normal", 0, groups=40, rows=0.05)
    errors = fit(MODELS["Normal"], X, group, 40, y).clustered(group).std_errors["beta"]
    for report in reports([address, "0"], [address, "1"]):
        assert_matches(report, reference, devices=4)
        np.testing.assert_allclose(report["clustered"], errors, rtol=0.01)
        np.testing.assert_allclose(report["observed"], y, rtol=1e-6)
