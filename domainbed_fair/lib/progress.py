"""Progress bars with the time left. They show on a terminal only, so logs stay clean."""

import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

tqdm.monitor_interval = 0  # no background thread, which would make forking unsafe
tqdm.set_lock(threading.RLock())  # the default is a semaphore, which a killed worker would leak


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> Any:
    return tqdm(items, desc=description, leave=False, disable=None, dynamic_ncols=True, **options)
