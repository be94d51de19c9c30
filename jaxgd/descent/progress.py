"""A progress bar that appears only on long work, in a terminal or a notebook."""

import sys
import time
from typing import Any, Self

DELAY = 1.0  # seconds; shorter work shows nothing, and never imports tqdm


class Progress:
    """`show` is True, False, or None for "when someone is watching"."""

    def __init__(self, total: int | None, unit: str, show: bool | None) -> None:
        self._total, self._unit, self._show = total, unit, show
        self._began: float | None = None
        self._bar: Any = None
        self._done = 0

    def advance(self, count: int, cost: float) -> None:
        self.update(self._done + count, cost)

    def update(self, done: int, cost: float | None = None) -> None:
        self._done = done
        if self._bar is None:
            self._began = self._began or time.monotonic()  # so compiling does not count
            is_due = self._show is None and time.monotonic() - self._began >= DELAY
            if not (self._show or is_due):
                return
            self._bar = _new_bar(done, self._total, self._unit, bool(self._show))
        if cost is not None:
            self._bar.set_postfix_str(f"cost={cost:.7g}", refresh=False)
        self._bar.update(done - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _new_bar(done: int, total: int | None, unit: str, is_forced: bool) -> Any:
    from tqdm import tqdm

    # A notebook's stream is no terminal, but shows a text bar well and needs no widgets.
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    disable = False if is_forced or in_notebook else None
    return tqdm(initial=done, total=total, unit=unit, unit_scale=True, disable=disable)
