"""What a fit was made from: a NumPyro model or a `Simulator`, with its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ._arrays import fetch
from ._engine.options import Options
from ._interface import Data, Params, Program
from ._simulator import Simulator
from ._tracer import forward
from ._tracer.program import TracedProgram
from ._tracer.survey import bind

_MOST_VALUES = 10**9  # 8 GB


def public_name(site: str) -> str:
    """``obs_mask`` renames a site; the user knows it by the name they gave it."""
    return "+".join(part.removesuffix("_observed") for part in site.split("+"))


def _over_draws(function: Callable[..., Any], *draws: Any) -> Any:
    mapped = jax.jit(lambda *a: jax.lax.map(lambda one: function(*one), a, batch_size=50))
    size = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(mapped, *draws)))
    if size > _MOST_VALUES:
        raise ValueError(
            f"These draws would hold {size:,} values; the limit is {_MOST_VALUES:,}. Lower "
            "num_samples, or predict some of the rows at a time."
        )
    return fetch(mapped(*draws))


@dataclass(frozen=True, eq=False)
class Source:
    model: Callable[..., Any] | Simulator
    options: Options

    def bind(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Program, Data]:
        model, options = self.model, self.options
        if not isinstance(model, Simulator):
            return bind(model, args, kwargs, options.marginalize, options.use_priors)
        given = dict(zip(("X", "y"), args, strict=False)) | kwargs
        if len(args) + len(kwargs) != 2 or set(given) != {"X", "y"}:
            raise ValueError("A Simulator takes the arguments X and y, as in run(rng_key, X, y).")
        return model._bind(given["X"], given["y"], options.use_priors)

    def draws(self, program: Program, data: Data, thetas: np.ndarray, derived: bool) -> Params:
        """The parameters and deterministic sites, with the leading axes of ``thetas``."""

        def one(theta: jax.Array) -> Params:
            params = program.constrain(theta, data.inputs)
            if not (derived and isinstance(program, TracedProgram)):
                return params
            trace = program.run(theta, data.inputs)
            return params | {name: trace[name]["value"] for name in program.derived}

        flat = _over_draws(one, thetas.reshape(-1, thetas.shape[-1]))
        return jax.tree.map(lambda a: a.reshape(thetas.shape[:-1] + a.shape[1:]), flat)

    def predict(
        self, program: Program, draws: Params, key: jax.Array, args: tuple, kwargs: dict[str, Any]
    ) -> Params:
        """One simulated data set for each draw of the parameters."""
        model = self.model
        sites = [site for response in program.responses for site in response.sites]
        arguments = program.template.prepared((args, kwargs))

        def one(key: jax.Array, params: Params) -> Params:
            if isinstance(model, Simulator):
                drawn = model.sample(key, params, arguments[0][0] if args else arguments[1]["X"])
                return drawn if isinstance(drawn, dict) else {program.responses[0].name: drawn}
            trace = forward(model, arguments, params, sites, key)
            found = {public_name(n): trace.get(n, trace.get(public_name(n))) for n in sites}
            if missing := [name for name, site in found.items() if site is None]:
                raise ValueError(f"With these arguments the model has no site '{missing[0]}'.")
            return {name: site["value"] for name, site in found.items() if site}

        return _over_draws(one, jax.random.split(key, len(jax.tree.leaves(draws)[0])), draws)
