"""A progress bar that appears only on long work, in a terminal or a notebook."""

import time
from typing import Any, Self

DELAY = 1.0  # seconds; shorter work shows nothing, and never imports tqdm


class Progress:
    """`show` is True, False, or None for "when someone is watching"."""

    def __init__(self, total: int | None, unit: str, show: bool | None) -> None:
        self._options = {"total": total, "unit": unit, "disable": None if show is None else False}
        self._due = float("inf") if show is False else time.monotonic() + DELAY * (show is None)
        self._bar: Any = None

    def update(self, done: int, cost: float | None = None) -> None:
        if self._bar is None:
            if time.monotonic() < self._due:
                return
            self._bar = _new_bar(initial=done, **self._options)
        if cost is not None:
            self._bar.set_postfix_str(f"cost={cost:.7g}", refresh=False)
        self._bar.update(done - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _new_bar(disable: bool | None, **options: Any) -> Any:
    import sys

    from tqdm import tqdm

    # A notebook's stream is no terminal, but shows a text bar well and needs no widgets.
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return tqdm(disable=False if in_notebook else disable, unit_scale=True, **options)
