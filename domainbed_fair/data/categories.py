"""When two spellings name one category."""

import functools
import re
from collections.abc import Iterable, Sequence

import numpy as np

TRUTH_PAIRS = (("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("0", "1"))
TRUTHS = {word: truth for pair in TRUTH_PAIRS for word, truth in zip(pair, (False, True), strict=True)}


@functools.lru_cache(maxsize=1 << 16)
def category_key(text: str) -> str:
    """The form in which categories are compared: no letter case or final stop, and 1 and 1.0 alike."""
    text = text.removesuffix(".")
    if whole_number := re.fullmatch(r"(-?\d+)[.,]0{1,2}", text):
        return whole_number[1]
    return text.casefold()


def number_in(key: str) -> float | None:
    """None for a code so long that a float would round it."""
    return float(key) if re.fullmatch(r"-?\d{1,15}([.]\d+)?", key) else None


def spell_a_number_twice(names: Iterable[str]) -> bool:
    """As the codes 0731 and 731 do."""
    numbers = [number for key in set(map(category_key, names)) if (number := number_in(key)) is not None]
    return len(set(numbers)) < len(numbers)


def are_yes_and_no(names: Iterable[str]) -> bool:
    keys = set(map(category_key, names))
    return keys <= TRUTHS.keys() and any(keys >= set(pair) for pair in TRUTH_PAIRS)


def positions_among(known: Sequence[str], names: Sequence[str], exact: bool = False) -> np.ndarray:
    """Where each name is among the known categories, or -1.

    Formats respell values: a spreadsheet turns 0731 into 731, and a database turns True into 1. Unless
    `exact`, a name that is not known as it stands may be known in such a spelling.
    """
    keys = [category_key(name) for name in known]
    by_key = {key: position for position, key in enumerate(keys)}
    if are_yes_and_no(keys):
        by_truth = {TRUTHS[key]: position for position, key in enumerate(keys)}
        by_key = {word: by_truth[truth] for word, truth in TRUTHS.items()} | by_key
    by_number = {}
    if not exact and not spell_a_number_twice(keys):
        by_number = {number_in(key): position for position, key in enumerate(keys)}
        by_number.pop(None, None)
    found = (by_key.get(key, by_number.get(number_in(key), -1)) for key in map(category_key, names))
    return np.fromiter(found, np.intp, len(names))
