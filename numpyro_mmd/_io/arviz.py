"""A fit as ArviZ data: an `InferenceData` before ArviZ 1.0, and a `DataTree` since."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import arviz as az
import jax
import numpy as np
import pandas as pd
import xarray as xr

from .._analysis.names import Names
from .._base.errors import warn
from .._base.types import Arguments, Params
from .._fit.estimate import Fitted
from .._inference import draws
from .._jax.devices import fetch, seed_of
from .._model.arguments import arrays_in


class Extras(NamedTuple):
    """What is exported besides the fit itself."""

    arguments: Arguments  #: for predicting the fitted rows
    named: dict[str, Any]  #: the arguments by name
    attributes: dict[str, Any]
    latents: Params  #: draws of any per-row latents
    names: Names
    row_index: pd.Index | None


def flattened(values: Params) -> dict[str, np.ndarray]:
    """One array per name; a neural module's tree of weights gets dotted names."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(values)
    }


def apart_from_draws(name: str) -> str:
    """ArviZ keeps two names for its own dimensions, and would drop a variable that has one."""
    return f"{name}_" if name in ("chain", "draw") else name


def _pit(values: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The observation's rank among the draws, ties broken at random: uniform under the model."""
    below, equal = (values < y).sum(axis=0), (values == y).sum(axis=0)
    pit = (below + rng.random(y.shape) * (equal + 1)) / (len(values) + 1)
    return np.where(np.isnan(y), np.nan, pit)


def as_coordinate(index: pd.Index) -> np.ndarray:
    """In a type that netCDF holds."""
    plain = isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM"
    return index.to_numpy() if plain else np.array([str(label) for label in index])


def export(
    fitted: Fitted,
    extras: Extras,
    thetas: np.ndarray,
    stats: dict[str, np.ndarray],
    key: jax.Array,
    coords: Mapping[str, Any],
    user_dims: Mapping[str, Sequence[str]],
) -> Any:
    problem, estimate = fitted.problem, fitted.estimate
    program, space, data = problem.program, problem.space, problem.data
    posterior = draws.sites(program, data.inputs, thetas) | extras.latents
    params = {name: posterior[name] for name in space.layout.unravel(estimate.values)}
    params = jax.tree.map(np.concatenate, params)
    predicted = draws.predictions(space.program, extras.arguments, params, key, thetas[..., 0].size)
    observed, plates = program.observations(estimate.theta, data)
    plates |= {name: list(names) for name, names in user_dims.items()}

    def named(name: str, ndim: int) -> list[str]:
        given = plates.get(name, []) + [None] * ndim
        return [given[i] or f"{name}_dim_{i}" for i in range(ndim)]

    rows, rng = {}, np.random.default_rng(seed_of(key))
    for t, response in enumerate(program.responses):
        for name in response.sites:
            plates[name] = list(named(name, observed[name].ndim))
            counted = data.active[: len(data.y[t]), t].reshape(data.shapes[t])
            pit = _pit(predicted[name], observed[name], rng)
            pit[~counted] = np.nan
            columns = {"weight": estimate.weights[t], "outlier": estimate.flags[t].astype(np.int8)}
            columns = {kind: column.reshape(data.shapes[t]) for kind, column in columns.items()}
            # A censored value is a bound on the response, so its rank says nothing.
            for kind, column in (columns | ({} if response.censored else {"pit": pit})).items():
                rows[f"{name}_{kind}"], plates[f"{name}_{kind}"] = column, plates[name]

    constants = {}
    for name, value in extras.named.items():
        for k, array in enumerate(arrays := arrays_in(value)):
            label = name if len(arrays) == 1 else f"{name}.{k}"
            if label not in observed:
                constants[label] = fetch(array)
                if len(array) == data.shapes[0][0]:
                    plates.setdefault(label, plates[next(iter(observed))][:1])

    labels: dict[str, Any] = {}
    if extras.row_index is not None and extras.row_index.is_unique:
        labels = {plates[name][0]: as_coordinate(extras.row_index) for name in observed}
    for site, axes in extras.names.items():
        pairs = zip(named(site, len(axes)), axes, strict=True)
        labels |= {d: as_coordinate(pd.Index(given)) for d, given in pairs if given}
    coords = labels | dict(coords)

    def by_chain(values: np.ndarray) -> np.ndarray:
        return values.reshape(thetas.shape[:2] + values.shape[1:])

    penalties = np.array([space.penalty(theta)[0] for theta in np.concatenate(thetas)])
    sampled = {
        "posterior": flattened(posterior),
        "posterior_predictive": {name: by_chain(values) for name, values in predicted.items()},
        "sample_stats": stats | {"log_prior": by_chain(-penalties)},
    }
    fixed = {"observed_data": observed, "constant_data": constants, "row_diagnostics": rows}
    variables = {name for group in (sampled | fixed).values() for name in group}
    for name in sorted(variables & {"chain", "draw"}):
        warn(f"ArviZ has a dimension named '{name}', so that variable is exported as '{name}_'.")
    variables |= {"chain", "draw"}

    def dataset(group: dict[str, np.ndarray], leading: list[str]) -> xr.Dataset:
        arrays = {}
        for name, values in group.items():
            # netCDF has no "/" in names, and a variable named like a dimension would vanish.
            axes = [
                f"{d}_dim" if d in variables else d for d in named(name, values.ndim - len(leading))
            ]
            arrays[apart_from_draws(name).replace("/", ".")] = (
                [d.replace("/", ".") for d in leading + axes],
                values,
            )
        made = xr.Dataset(arrays, attrs=extras.attributes)
        given = {
            (f"{d}_dim" if d in variables - {"chain", "draw"} else d).replace("/", "."): np.asarray(
                v
            )
            for d, v in coords.items()
        }
        return made.assign_coords(
            {d: given.get(str(d), np.arange(n)) for d, n in made.sizes.items()}
        )

    groups: dict[str, Any] = {name: dataset(g, ["chain", "draw"]) for name, g in sampled.items()}
    groups |= {name: dataset(group, []) for name, group in fixed.items() if group}
    if az.__version__.startswith("0."):
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)
