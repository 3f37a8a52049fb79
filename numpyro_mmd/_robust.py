"""The `robust` decorator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpyro

from ._arguments import as_arrays, digest
from ._arrays import precise
from ._errors import NoObservations
from ._inference.posterior import Posterior
from ._mmd import MMD
from ._model import call_robustly, call_unobserved, observed_sites
from ._tracer.survey import call_of

_REMEMBERED = 4  # data sets


def robust(model: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a NumPyro model robust, as ``@robust`` or ``@robust(**options)``.

    `NUTS` and `SVI` on the result target the MMD posterior. Called without observations, as by
    `Predictive`, it is the original model. It calibrates itself by one `MMD` fit with these
    options, the first time that it sees each data set, and its ``fit`` is ``MMD(...).run``.
    """
    if model is None:
        return functools.partial(robust, **options)
    if not callable(model):
        raise ValueError(f"robust needs a NumPyro model function; got {type(model).__name__}.")
    estimator = MMD(model, **options)
    original: Any = estimator._source.model
    posteriors: dict[str, Posterior] = {}

    def calibrated(args: tuple, kwargs: dict[str, Any]) -> Posterior:
        # Samplers call a model while they are tracing it, but the fit needs real numbers.
        with jax.core.eval_context(), precise():
            leaves, tree = jax.tree.flatten(as_arrays((args, kwargs)))
            key = digest(call_of(original, args, kwargs)[0].fingerprint, tree, *leaves)
            if key not in posteriors:
                if len(posteriors) == _REMEMBERED:
                    del posteriors[next(iter(posteriors))]
                fit = estimator._fit(jax.random.key(0), args, kwargs, for_sampling=True)
                posteriors[key] = fit._posterior
            return posteriors[key]

    @functools.wraps(original)
    def robust_model(*args: Any, **kwargs: Any) -> Any:
        own = observed_sites(original, args, kwargs)
        if not own or numpyro.get_mask() is False:
            return call_unobserved(original, own, args, kwargs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            raise ValueError(
                "@robust calibrates itself on the data, but here they are traced, as under jax.jit "
                "or jit_model_args=True. Run fit = model.fit(rng_key, ...), and use fit.model."
            )
        try:
            posterior = calibrated(args, kwargs)
        except NoObservations:  # Only hyperparameters are observed.
            return call_unobserved(original, own, args, kwargs)
        return call_robustly(posterior, original, args, kwargs)

    robust_model.fit = estimator.run  # type: ignore[attr-defined]
    robust_model._undecorated = (robust_model, original)  # type: ignore[attr-defined]
    return robust_model
