"""Each of these fails if NumPyro changes a behaviour that the package relies on."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density, log_likelihood

from numpyro_mmd._jax import numpyro_internals as internals


def test_a_mask_is_a_bool_or_has_the_batch_shape():
    law = dist.Normal(np.zeros((3, 2)))
    assert internals.mask_of(law.mask(False)) is False
    np.testing.assert_array_equal(
        internals.mask_of(law.mask(np.array([True, False]))), [[1, 0]] * 3
    )


def test_a_transforms_attributes_leave_out_its_inverse():
    transform = dist.transforms.AffineTransform(2.0, 3.0)
    before, inverse = internals.attributes_of(transform), transform.inv
    assert 2.0 in before and internals.attributes_of(transform) == before
    assert internals.attributes_of(inverse) == []


def test_the_sites_inside_a_scan_are_marked():
    def model():
        first = numpyro.sample("outside", dist.Normal())
        scan(lambda last, _: (numpyro.sample("inside", dist.Normal(last)), None), first, None, 2)

    trace = handlers.trace(handlers.seed(model, 0)).get_trace()
    assert internals.is_scanned(trace["inside"]) and not internals.is_scanned(trace["outside"])


def test_provenance_follows_values_and_not_shapes():
    def function(a, b):
        return {"both": a * b, "first": jnp.exp(a), "none": jnp.ones_like(b)}

    found = internals.provenance(function, a=np.ones(2), b=np.ones(2))
    assert found == {"both": {"a", "b"}, "first": {"a"}, "none": set()}


def test_a_marked_site_tells_a_joint_density_from_a_log_likelihood():
    class Telling(dist.Normal):
        def log_prob(self, value, intermediates=None):
            return jnp.array(1.0 if intermediates else 2.0)

    class Mark(numpyro.primitives.Messenger):
        def process_message(self, msg):
            internals.mark_for_joint_density(msg)

    model = Mark(lambda: numpyro.sample("y", Telling(), obs=0.0))
    joint, trace = log_density(model, (), {}, {})
    assert joint == 1 and internals.is_marked(trace["y"])
    assert log_likelihood(model, {}, batch_ndims=0)["y"] == 2
    assert not internals.is_marked(handlers.trace(model.fn).get_trace()["y"])
