"""NumPyro's private and unstable parts. Each has a test in ``tests/unit/jax_layer/``."""

from collections.abc import Callable
from typing import Any

from numpyro.ops.provenance import eval_provenance


def mask_of(masked: Any) -> Any:
    """That of a `MaskedDistribution`: a bool, or an array with its batch shape."""
    return masked._mask


def attributes_of(part: Any) -> list[Any]:
    """Those of a distribution or a transform, less the inverse, which refers back to it."""
    return [value for name, value in vars(part).items() if name != "_inv"]


def is_scanned(site: dict[str, Any]) -> bool:
    return bool(site.get("_control_flow_done"))


def provenance(function: Callable[..., Any], **arguments: Any) -> Any:
    """For each array that the function returns, the names of the arguments that it depends on."""
    return eval_provenance(function, **arguments)


def mark_for_joint_density(site: dict[str, Any]) -> None:
    """A joint density then calls ``log_prob(value, intermediates)``, and a log-likelihood not."""
    site["intermediates"] = [()]


def is_marked(site: dict[str, Any]) -> bool:
    return bool(site["intermediates"])
