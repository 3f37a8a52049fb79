"""Writing a fit to one file, and reading it back against its model."""

import json
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

import numpy as np
import pandas as pd
import xarray as xr

from .._base.errors import MMDWarning, listing, warn
from .._inference import draws
from .._model.formula.model import Regression
from .._model.formula.parsing import further_formulas
from .._model.simulator import Simulator
from .._model.source import Model, Source, undecorated
from .._record import FitRecord, OtherModel
from . import format_1, formulas, names
from .arviz import apart_from_draws, as_coordinate, flattened
from .identity import SavedRecord, identity_of
from .outline import Code, Contents, HoldsCode, built, outline
from .replace import replacing

VERSION = 2
_VERSION_NAME, _GROUPS_NAME, _OUTLINE = "numpyro_mmd_format", "numpyro_mmd_groups", "outline.json"
_ENGINE: Final = "h5netcdf"
#: For ArviZ, the file holds min(_DRAWS, _MOST_VALUES / number of parameters) draws.
_DRAWS, _MOST_VALUES = 1000, 10**6
#: The groups that hold the user's own values, which may be code.
_GIVEN = ("options", "data")


def _contents(record: FitRecord) -> Contents:
    fitted = record.fitted
    contents: Contents = {
        "data": {} if record.design else record.named_arguments(),
        "model": {"num_positional": len(record.arguments[0])} | identity_of(record),
        "params": {"labels": fitted.problem.space.layout.labels()},
    }
    names.store(record.options, names.OPTIONS, contents)
    names.store(record.settings, names.SETTINGS, contents)
    names.store(replace(record.estimate, suspects=record.suspects), names.ESTIMATE, contents)
    del contents["options"]["optim"]  # It is code, and any refit can do without it.
    if record.clusters is not None:
        contents["rows"]["clusters"] = record.clusters
    if record.crossing is not None:
        contents["rows"]["second_clusters"] = record.crossing
    if record.design is not None:
        contents["formula"] = formulas.entries_of(record.design)
    if record.errors_are_ready:
        with warnings.catch_warnings(action="ignore", category=MMDWarning):
            contents["params"]["std_error"] = record.approximation.errors()
    return contents


def _dataset(group: str, entries: dict[str, Any]) -> tuple[xr.Dataset, list[str]]:
    """Arrays as variables, the rest in the outline. Also the names of the entries that are code."""
    arrays, nodes, code = dict[str, np.ndarray](), {}, []
    for k, (name, value) in enumerate(entries.items()):
        label = name if name.isascii() and name.isidentifier() else f"entry.{k}"
        try:
            nodes[name] = outline(value, label, arrays)
        except HoldsCode as error:
            if group not in _GIVEN:
                raise ValueError(
                    f"The data hold labels of the type {error}, which a file cannot. Convert that "
                    "column or index to text, and fit again."
                ) from None
            nodes[name] = ["code", name]
            code.append(name)
    arrays[_OUTLINE] = np.frombuffer(json.dumps(nodes).encode(), np.uint8)
    variables = {
        name: ([f"{name}.axis{k}" for k in range(array.ndim)], array)
        for name, array in arrays.items()
    }
    return xr.Dataset(variables, attrs={} if group == "data" else _attributes(entries)), code


def _attributes(entries: dict[str, Any]) -> dict[str, str]:
    """For other programs, the entries that JSON holds as they are. `read` uses the outline."""
    found = {}
    for name, value in entries.items():
        with suppress(TypeError):
            found[name] = json.dumps(value)
    return found


def _posterior(record: FitRecord) -> xr.Dataset:
    """Normal draws or, if the errors have not been formed, the estimate alone."""
    space, thetas = record.fitted.problem.space, record.estimate.theta[None]
    if record.errors_are_ready and not record.estimate.rough:
        count = int(np.clip(_MOST_VALUES // thetas.size, 1, _DRAWS))
        with warnings.catch_warnings(action="ignore", category=MMDWarning):
            thetas = record.approximation.draws(np.random.default_rng(0), count)
    variables, labels = {}, dict[str, np.ndarray]()
    for site, values in flattened(draws.parameters(space.program, space.inputs, thetas)).items():
        name = apart_from_draws(site).replace("/", ".")
        axes = [f"{name}_dim_{k}" for k in range(values.ndim - 1)]
        variables[name] = (["chain", "draw", *axes], values[None])
        named = zip(axes, record.names.get(site, ()), strict=False)
        labels |= {axis: as_coordinate(pd.Index(given)) for axis, given in named if given}
    made = xr.Dataset(variables, attrs={"inference_library": "numpyro_mmd", "method": "normal"})
    return made.assign_coords({axis: np.arange(n) for axis, n in made.sizes.items()} | labels)


def write(record: FitRecord, path: str | os.PathLike) -> None:
    groups, code = {}, []
    with record.live():
        for name, entries in _contents(record).items():
            groups[name], more = _dataset(name, entries)
            code += more
        root = xr.Dataset(attrs={_VERSION_NAME: VERSION, _GROUPS_NAME: " ".join(groups)})
        groups["posterior"] = _posterior(record)
    if code:
        example = ", ".join(f"{name}=..." for name in code)
        warn(f"A file holds no code, so give that again: load(path, model, {example}).")
    with replacing(path) as draft:
        root.to_netcdf(draft, engine=_ENGINE)
        for name, group in groups.items():
            # HDF5 has no checksum for a scalar.
            encoding = {key: {"fletcher32": True} for key, v in group.data_vars.items() if v.ndim}
            group.to_netcdf(draft, mode="a", group=name, engine=_ENGINE, encoding=encoding)


def _arrays(path: str | os.PathLike, group: str) -> dict[Any, np.ndarray]:
    found = xr.load_dataset(path, group=group, engine=_ENGINE, decode_cf=False)
    return {name: variable.values for name, variable in found.items()}


def _entries(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    nodes = json.loads(arrays[_OUTLINE].tobytes())
    return {name: built(node, arrays) for name, node in nodes.items()}


def _reason(error: Exception) -> str:
    """An exception's text may be empty, or a bare key."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def contents_of(path: str | os.PathLike) -> Contents:
    """Of a file of any format, under the names of the newest."""
    Path(path).open("rb").close()  # A file that is missing gets Python's own error.
    try:
        attributes = xr.load_dataset(path, engine=_ENGINE).attrs
        version = attributes.get(_VERSION_NAME)
        if version == 1:
            return format_1.contents(_arrays(path, format_1.GROUP))
        if version == VERSION:
            groups = attributes[_GROUPS_NAME].split()
            return {group: _entries(_arrays(path, group)) for group in groups}
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is truncated or damaged, or is no netCDF file ({_reason(error)})."
        ) from error
    if version is None:
        raise ValueError(
            f"{path} was not written by fit.save. A file from to_arviz holds draws and no fit: "
            "open it with arviz.from_netcdf."
        )
    raise ValueError(
        f"{path} has format version {version}, which is newer than this release's {VERSION}. "
        "Upgrade numpyro_mmd."
    )


def _record(contents: Contents, model: Model, code: dict[str, Any]) -> FitRecord:
    lacking = {
        group: [name for name, value in contents[group].items() if isinstance(value, Code)]
        for group in _GIVEN
    }
    if (wanted := set().union(*lacking.values())) != set(code):
        raise ValueError(
            f"Beside the model, load needs by name what a file cannot hold: here, "
            f"{listing(sorted(wanted)) or 'nothing'}. It got {listing(code) or 'nothing'}."
        )
    for group, given in lacking.items():
        contents[group] |= {name: code[name] for name in given}
    options, items = names.restore(names.OPTIONS, contents), list(contents["data"].items())
    count = contents["model"].pop("num_positional")
    items = list(model.design.arguments.items()) if isinstance(model, Regression) else items
    return SavedRecord(
        Source(undecorated(model), options.marginalize, options.use_priors, options.weighting),
        options,
        (tuple(value for _, value in items[:count]), dict(items[count:])),
        names.restore(names.SETTINGS, contents),
        names.restore(names.ESTIMATE, contents),
        contents["rows"].get("clusters"),
        contents["rows"].get("second_clusters"),
        identity=contents["model"],
        kernel_was_given=bool(lacking["options"]),
    )


def _checked(path: Any, contents: Contents, model: Any, code: dict, scope: Mapping) -> FitRecord:
    try:
        if "formula" in contents:
            further = further_formulas(code.pop("dispersion", None), code.pop("zeros", None))
            model = Regression(formulas.design_of(contents, model, further, scope))
        record = _record(contents, model, code)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: it lacks an entry ({_reason(error)}).") from error
    try:
        record.fitted  # noqa: B018  Another model is refused now.
    except (OtherModel, Warning):
        raise
    except Exception as error:
        raise OtherModel(f"fails on the file's data ({_reason(error)})") from error
    return record


def read(
    path: str | os.PathLike, model: Any, code: dict[str, Any], scope: Mapping[str, Any]
) -> FitRecord:
    """``scope`` holds the caller's variables, for a formula."""
    contents = contents_of(path)
    if "formula" not in contents and not (callable(model) or isinstance(model, Simulator)):
        raise ValueError(f"model must be the NumPyro model or Simulator of the fit; got {model!r}.")
    try:
        return _checked(path, contents, model, code, scope)
    except OtherModel as error:
        if "formula" in contents and formulas.is_early(contents["formula"]):
            raise ValueError(f"{error}{formulas.misreading(model, contents['formula'])}") from error
        raise
