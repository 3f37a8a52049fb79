import importlib
import os
from contextlib import suppress

# The tests run in two processes, whose own thread pools would only compete for the cores.
os.environ.update(PJRT_NPROC="1", OPENBLAS_NUM_THREADS="1")
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # See `optimised`.

import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    """ArviZ 0.23 writes a stamp file on its first import of the day, and workers race for it.

    This runs in the main process before they start.
    """
    importlib.import_module("numpyro")  # Or ArviZ 1.3 would leave a lazy stand-in for it.
    importlib.import_module("arviz")
    # XLA's older code generator takes half the time. A flag that it does not know is fatal, but
    # an option raises, so this is asked first. The workers then inherit the flag.
    with suppress(jax.errors.JaxRuntimeError):
        jax.jit(lambda: 0).lower().compile({"xla_cpu_use_fusion_emitters": False})
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"


@pytest.fixture(autouse=True, scope="session")
def reuse_compiled_code(tmp_path_factory):
    """Different tests often compile the same program."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    folder = jax.config.jax_compilation_cache_dir or shared / "compiled"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def optimised():
    """For a test whose time goes on running its compiled code. That of most goes on compiling."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """A process can map only so many executables, and each module compiles its own models."""
    yield
    jax.clear_caches()
