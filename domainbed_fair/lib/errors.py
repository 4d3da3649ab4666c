"""Mistakes that the user can mend, each told in one line."""

import difflib
import re
from collections.abc import Iterable, Sequence


class UserError(ValueError):
    """Bad input. Commands print the message without a traceback."""


def unknown(what: str, name: str, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among the choices, with the nearest one."""
    by_spelling = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.casefold(), by_spelling, n=1, cutoff=0)
    hint = f"; the nearest is {by_spelling[nearest[0]]!r}" if nearest else ""
    listing = f" (choices: {', '.join(by_spelling.values())})" if 1 < len(by_spelling) <= 10 else ""
    return UserError(f"unknown {what} {name!r}{hint}{listing}")


def pick(what: str, name: str, choices: Iterable[str]) -> str:
    """The choice that `name` means, whatever its letter case, spaces, hyphens and underscores."""
    choices = list(choices)
    if name in choices:
        return name
    matches = [choice for choice in choices if plain(choice) == plain(name)]
    if len(matches) != 1:
        raise unknown(what, name, choices)
    return matches[0]


def plain(name: str) -> str:
    """The form in which names are compared."""
    return re.sub(r"(?<=\w)[\s_-]+", "", name.strip()).casefold()


def listed(names: Sequence[str], most: int = 12) -> str:
    """For a line that must stay short, however many there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
