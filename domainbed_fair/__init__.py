"""Does a classifier stay fair and accurate on a domain that it never saw?

The names below load on first use, so that commands which need no torch start at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from domainbed_fair.api import (
        audit,
        calibrate,
        check_algorithm,
        check_dataset,
        check_metric,
        export,
        from_dataframe,
        load_model,
        results,
        sweep,
        train,
    )
    from domainbed_fair.lib.errors import UserError

__all__ = [
    "UserError",
    "audit",
    "calibrate",
    "check_algorithm",
    "check_dataset",
    "check_metric",
    "export",
    "from_dataframe",
    "load_model",
    "results",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("domainbed_fair.api"), name)
