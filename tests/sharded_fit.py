"""Run by test_devices.py in fresh processes, since JAX fixes its devices when it starts."""

import json
import sys
import warnings

import jax

jax.config.update("jax_num_cpu_devices", 2)
if len(sys.argv) > 1:
    address, process = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)

import numpy as np  # noqa: E402
from jax.sharding import NamedSharding, PartitionSpec  # noqa: E402

from benchmarks.common import linear, linear_data  # noqa: E402
from benchmarks.multilevel import MODELS, simulate  # noqa: E402
from numpyro_mmd import MMDWarning  # noqa: E402
from numpyro_mmd._jax.precision import precise  # noqa: E402
from numpyro_mmd._model.source import Source  # noqa: E402
from numpyro_mmd._rows import fused_loss as loss  # noqa: E402
from tests.helpers import KEY, fit  # noqa: E402

sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))


def sharded(*arrays):
    return [jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for a in arrays]


def centred(X, y, noise):
    """It cannot be sliced."""
    linear(X - X.mean(axis=0) + noise(), y)


def refusal(noise):
    try:
        with precise(), warnings.catch_warnings(action="error", category=MMDWarning):
            Source(centred).bind(((*sharded(*arrays), noise), {}))
    except ValueError as error:
        return str(error)
    return None


arrays = [a.astype(np.float32) for a in linear_data(2000, 0.1)]
X, y = sharded(*arrays)

shards, compiled = set(), loss._evaluate


def spy(integrand, theta, anchor, block, *rest):
    covariates = block.inputs.rows[0]
    shards.add(len(covariates) // len(covariates.addressable_shards[0].data))
    return compiled(integrand, theta, anchor, block, *rest)


loss._evaluate = spy
result = fit(linear, X, y, batch_size=300)
loss._evaluate = compiled
report = {"beta": result.params["beta"], "weights": result.weights, "shards": list(shards)}
report["steady"] = refusal(lambda: 0.0)
if len(sys.argv) == 1:
    report["unsteady"] = refusal(np.random.default_rng(0).normal)
    report["spread"] = fit(linear, *arrays).get_samples(KEY, 200, "bootstrap")["beta"].std(axis=0)
else:
    X, group, y = sharded(*simulate("Normal", 0, groups=40, rows=0.05)[:3])
    result = fit(MODELS["Normal"], X, group, 40, y).clustered(group)
    report["clustered"] = result.std_errors["beta"]
    report["observed"] = result.to_arviz(KEY, 2).observed_data["y"].values
print(json.dumps({name: np.asarray(value).tolist() for name, value in report.items()}))
