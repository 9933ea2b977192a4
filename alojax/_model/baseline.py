"""Breslow's estimate of Cox's baseline hazard, as a table of its steps."""

from typing import Any

import numpy as np

from .._backend.arrays import Array, first, xp
from .._backend.choice import is_traced
from .._backend.control import scan
from .._data.arrays import as_array, as_rows
from .ranges import running_sums
from .risk_sets import RiskSets, tie_width
from .survival_labels import Spells, stratum_numbers


def baseline_hazard(spells: Spells, z: Array, weights: Array) -> Array:
    """(2, rows): the distinct event times, and the log cumulative hazard at each for ``z = 0``.

    With strata a third row holds each step's stratum, by which the steps are sorted first. A stratum whose first row is
    not an event begins with a step of height 0. The last step is repeated as padding, so no censored time is stored.
    """
    sets = RiskSets.of(spells)
    found = sets.hazards(z, weights)
    counted = found.counted > 0
    is_step = _is_first(counted, sets.start)
    if spells.stratum is not None:
        is_step |= _is_first(sets.sorted(weights) > 0, sets.strata)
    steps = xp.cumsum(is_step)
    count = xp.maximum(steps[-1], 1)
    places = xp.minimum(xp.searchsorted(steps, xp.arange(1, len(z) + 1)[first(count)]), len(z) - 1)

    heights = xp.where(counted, sets.tie_sums(found.events * found.inverses), 1)
    logs = _accumulated(xp.where(counted, xp.log(heights) - found.level, -np.inf)[places], sets.strata[places])
    table = [(sets.sorted(spells.stop) * counted)[places], logs]
    table += [] if spells.stratum is None else [sets.sorted(spells.stratum)[places]]
    return xp.stack(table)[:, xp.minimum(xp.arange(len(z)), count - 1)]


def log_cumulative_hazard(baseline: Array, times: Array, strata: Array | None) -> Array:
    """The baseline's value at ``times``, in ``strata`` that broadcast against them. NaN for an unknown stratum."""
    count = baseline.shape[1]
    begin, end, last = 0, count, baseline[0].max()
    reached = times + tie_width(times, last - xp.where(baseline[0] > 0, baseline[0], last).min())
    if strata is not None:
        begin, end = (xp.searchsorted(baseline[2], strata, side=side) for side in ("left", "right"))

    def bisect(passed: Array, bit: Array) -> tuple[Array, None]:
        further = passed + (1 << bit)
        is_passed = (further <= end) & (baseline[0][xp.minimum(further, count) - 1] <= reached)
        return xp.where(is_passed, further, passed), None

    passed, _ = scan(bisect, begin + xp.zeros(times.shape, int), xp.arange(count.bit_length())[::-1])
    return xp.where(begin == end, np.nan, xp.where(passed > begin, baseline[1][passed - 1], -np.inf))


def checked_strata(strata: Any, names: tuple[str, ...] | None, baseline: Array | None, z: Array) -> Array | None:
    """The strata of the new rows whose predictions are ``z``, coded as in ``baseline``."""
    if baseline is None or baseline.shape[-2] == 2:
        if strata is not None:
            raise ValueError("strata is given, but the fit has none. Leave it out, or fit Cox(strata=True).")
        return None
    if strata is None:
        raise ValueError("Each stratum has its own baseline hazard. Give strata=, with one for each row or for all.")
    given = strata if is_traced(strata) else np.asarray(strata)
    numbers = as_array("strata", given) if names is None else stratum_numbers(names, given)
    numbers = as_rows("strata", numbers, z.shape[-1]) if numbers.ndim else xp.full(z.shape[-1], numbers)
    numbers = numbers.astype(baseline.dtype)
    if baseline.dtype == np.float32 and not is_traced(numbers) and np.any(np.abs(np.asarray(numbers)) >= 2**24):
        raise ValueError("This fit holds its strata in float32, which confuses numbers this large. Recode them.")
    if not is_traced((numbers, baseline)) and not (known := np.isin(numbers, np.asarray(baseline)[..., 2, :])).all():
        unknown = np.ravel(given).tolist()[np.argmin(known)]
        raise ValueError(f"The fit has no rows of the stratum {unknown!r}, and so no baseline for it. Give one it has.")
    return numbers


def _is_first(marked: Array, starts: Array) -> Array:
    """Whether each entry is the first ``marked`` one of its run. ``starts`` has the index at which its run begins."""
    before = running_sums(marked.astype(starts.dtype))
    return marked & (before[:-1] == before[starts])


def _accumulated(logs: Array, strata: Array) -> Array:
    """The cumulative ``logaddexp`` within each stratum, by a prefix scan of log₂ n passes."""

    def double(logs: Array, bit: Array) -> tuple[Array, None]:
        earlier = xp.arange(len(logs)) - (1 << bit)
        is_alike = (earlier >= 0) & (strata[earlier] == strata)
        return xp.logaddexp(logs, xp.where(is_alike, logs[earlier], -np.inf)), None

    return scan(double, logs, xp.arange(len(logs).bit_length()))[0]
