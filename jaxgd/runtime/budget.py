"""Decides when a compile repays its wait: by counted work, never by the clock."""

SHORT_WORK = 10**7  # numbers computed

forced: bool | None = None  # for tests: True runs all that it can from Python, and False nothing


def is_short(work: float) -> bool:
    return work <= SHORT_WORK if forced is None else forced
