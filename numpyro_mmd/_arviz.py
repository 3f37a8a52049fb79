"""A fit as ArviZ data: an `InferenceData` before ArviZ 1.0, and a `DataTree` since."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import arviz as az
import jax
import numpy as np
import xarray as xr

from ._arguments import arrays_in, by_name
from ._arrays import fetch, seed_of
from ._interface import Params
from ._simulator import Simulator
from ._source import public_name
from ._tracer.program import TracedProgram

if TYPE_CHECKING:
    from ._result import Fit

Dims = dict[str, list[str | None]]


def _flattened(values: Params) -> dict[str, np.ndarray]:
    """One array per name; a neural module's tree of weights gets dotted names."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(values)
    }


def _traced(fit: "Fit") -> tuple[dict[str, np.ndarray], Dims]:
    """The observed values, and each site's plate names by axis."""
    program, data = fit._program, fit._solution.target.space.data
    if not isinstance(program, TracedProgram):
        shape = np.shape(by_name(lambda X, y: None, *fit._arguments)["y"])
        return {"y": data.y[0].reshape(shape)}, {}
    arguments = program.template.prepared(fit._arguments)
    inputs = (
        data.inputs
        if isinstance(fit._source.model, Simulator)
        else program.template.inputs(arguments)
    )
    observed = {}
    dims: Dims = {}
    responses = {site for response in program.responses for site in response.sites}
    for name, site in program.run(fit._solution.theta, inputs).items():
        if site["type"] not in ("sample", "deterministic") or not hasattr(site["value"], "shape"):
            continue
        shape = site["value"].shape
        end = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
        names: list[str | None] = [None] * len(shape)
        for frame in site["cond_indep_stack"]:
            if 0 <= end + frame.dim and shape[end + frame.dim] == frame.size:
                names[end + frame.dim] = frame.name
        if name in responses:
            name = public_name(name)
            observed[name] = fetch(site["value"])
        dims.setdefault(name, names)
    return observed, dims


def _pit(draws: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The observation's rank among the draws, ties broken at random: uniform under the model."""
    below, equal = (draws < y).sum(axis=0), (draws == y).sum(axis=0)
    pit = (below + rng.random(y.shape) * (equal + 1)) / (len(draws) + 1)
    return np.where(np.isnan(y), np.nan, pit)


def export(
    fit: "Fit",
    thetas: np.ndarray,
    stats: dict[str, np.ndarray],
    method: str,
    key: jax.Array,
    coords: Mapping[str, Any],
    user_dims: Mapping[str, Sequence[str]],
) -> Any:
    program, space = fit._program, fit._solution.target.space
    draws = fit._draws(thetas)
    params = jax.tree.map(np.concatenate, {name: draws[name] for name in fit.params})
    predicted = fit._source.predict(program, params, key, *fit._arguments)
    observed, plates = _traced(fit)
    plates |= {name: list(names) for name, names in user_dims.items()}

    def named(name: str, ndim: int) -> list[str]:
        given = plates.get(name, []) + [None] * ndim
        return [given[i] or f"{name}_dim_{i}" for i in range(ndim)]

    rows, rng = {}, np.random.default_rng(seed_of(key))
    for t, response in enumerate(program.responses):
        for name in map(public_name, response.sites or [response.name]):
            plates[name] = list(named(name, observed[name].ndim))
            counted = space.data.weights[: response.size, t].reshape(response.shape) > 0
            pit = _pit(predicted[name], observed[name], rng)
            pit[~counted] = np.nan
            columns = {"weight": fit._weights[t], "outlier": fit._flags[t].astype(np.int8)}
            columns = {kind: column.reshape(response.shape) for kind, column in columns.items()}
            # A censored value is a bound on the response, so its rank says nothing.
            for kind, column in (columns | ({} if response.censored else {"pit": pit})).items():
                rows[f"{name}_{kind}"], plates[f"{name}_{kind}"] = column, plates[name]

    model = fit._source.model
    arguments = by_name(lambda X, y: None, *fit._arguments) if isinstance(model, Simulator) else (
        by_name(model, *fit._arguments)
    )  # fmt: skip
    constants = {}
    for name, value in arguments.items():
        for k, array in enumerate(arrays := arrays_in(value)):
            label = name if len(arrays) == 1 else f"{name}.{k}"
            if label not in observed:
                constants[label] = fetch(array)
                if len(array) == program.responses[0].shape[0]:
                    plates.setdefault(label, plates[next(iter(observed))][:1])

    def by_chain(values: np.ndarray) -> np.ndarray:
        return values.reshape(thetas.shape[:2] + values.shape[1:])

    penalties = np.array([space.penalty(theta)[0] for theta in np.concatenate(thetas)])
    sampled = {
        "posterior": _flattened(draws),
        "posterior_predictive": {name: by_chain(values) for name, values in predicted.items()},
        "sample_stats": stats | {"log_prior": by_chain(-penalties)},
    }
    fixed = {"observed_data": observed, "constant_data": constants, "row_diagnostics": rows}
    variables = {name for group in (sampled | fixed).values() for name in group}

    def dataset(group: dict[str, np.ndarray], leading: list[str]) -> xr.Dataset:
        arrays = {}
        for name, values in group.items():
            # netCDF has no "/" in names, and a variable named like a dimension would vanish.
            axes = [
                f"{d}_dim" if d in variables else d for d in named(name, values.ndim - len(leading))
            ]
            arrays[name.replace("/", ".")] = ([d.replace("/", ".") for d in leading + axes], values)
        data = xr.Dataset(arrays, attrs=attributes)
        given = {f"{d}_dim" if d in variables else d: np.asarray(v) for d, v in coords.items()}
        return data.assign_coords(
            {d: given.get(str(d), np.arange(n)) for d, n in data.sizes.items()}
        )

    attributes = {
        "inference_library": "numpyro_mmd",
        "method": method,
        "estimator": fit._source.options.estimator,
        "contamination": fit.contamination,
        "converged": int(fit.converged),
    }
    groups: dict[str, Any] = {name: dataset(g, ["chain", "draw"]) for name, g in sampled.items()}
    groups |= {name: dataset(group, []) for name, group in fixed.items() if group}
    if az.__version__.startswith("0."):
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)
