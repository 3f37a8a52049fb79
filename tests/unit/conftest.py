import pytest

from numpyro_mmd._jax.precision import precise


@pytest.fixture(autouse=True)
def in_the_packages_scope():
    """The public entry points open this scope, and all that lies below them expects it."""
    with precise():
        yield


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Overrides the suite's own: these modules share a few small programs, so keep them."""
