"""Opening a saved fit."""

import os
from collections.abc import Callable
from typing import Any

from formulaic.utils.context import capture_context

from .._model.simulator import Simulator
from .fit import Fit


def load(path: str | os.PathLike, model: Callable[..., Any] | Simulator | str, **code: Any) -> Fit:
    """The `Fit` that `Fit.save` wrote, without refitting. No code in the file is run.

    Args:
        model: The model that was fitted, or the formula. It is checked against the file.
        code: By name, whatever else was code, which a file does not hold: the formulas
            ``dispersion`` and ``zeros``, or an argument or a kernel that was a function.
    """
    from .._io.netcdf import read  # xarray is slow to import.

    scope = capture_context(1) if isinstance(model, str) else None
    return Fit(read(path, model, code, scope or {}))
