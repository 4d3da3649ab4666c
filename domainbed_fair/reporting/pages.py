"""Pages that open with no network and run no script. The templates lie in `templates/`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from domainbed_fair.lib import outputs
from domainbed_fair.lib.files import write_atomically


@dataclass(frozen=True)
class Span:
    """One domain's ratio with its interval."""

    name: str
    value: float
    low: float
    high: float
    verdict: str

    @property
    def is_measured(self) -> bool:
        return not math.isnan(self.value + self.low + self.high)


@dataclass(frozen=True)
class Strip:
    """A plot of each domain against the level. It is a table, so it fits any width and any number of rows."""

    level: float
    spans: list[Span]


def write(path: Path, template: str, **values: Any) -> None:
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    page = environment.get_template(template).render(**values)
    write_atomically(path, outputs.sealed(page.replace("\r", "")))
