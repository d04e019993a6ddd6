"""What the gaps between a column's sorted values show: its groups' spread, and its grid."""

import math

from fastem._kernels.runtime.compiler import kernel, micro_kernel
from fastem._typing import Array

_SAME_VALUE = 1e-15  # relative differences that are only rounding
_SAME_GAP = 0.01


@micro_kernel
def _merge_repeats(values: Array, weights: Array) -> int:
    """Move the distinct values to the front, with their total weights, and count them."""
    count = 0
    for i in range(len(values)):
        if count and values[i] - values[count - 1] <= _SAME_VALUE * abs(values[i]):
            weights[count - 1] += weights[i]
        elif values[i] == values[i]:
            values[count], weights[count] = values[i], weights[i]
            count += 1
    return count


@micro_kernel
def _pool(values: Array, weights: Array, widest: float) -> tuple[float, float, int]:
    """Cut at every gap over `widest`, and pool the groups that have more than one value.

    Returns their variance, the fraction of the weight that they hold, and the number of cuts.
    """
    scatter = pooled = total = weight = linear = square = 0.0
    origin, n_cuts = values[0], 0
    for i in range(len(values)):
        error, own = values[i] - origin, weights[i] if len(weights) else 1.0
        weight, linear, square = weight + own, linear + own * error, square + own * error * error
        if i + 1 == len(values) or values[i + 1] - values[i] > widest:
            scatter += square - linear * linear / weight
            pooled, total = pooled + weight * (error > 0), total + weight
            origin, n_cuts = values[min(i + 1, len(values) - 1)], n_cuts + 1
            weight = linear = square = 0.0
    return max(scatter, 0.0) / pooled, pooled / total, n_cuts - 1


@micro_kernel
def _count_gaps(values: Array, low: float, high: float) -> int:
    """Those that are over `low`, and at most `high`."""
    found, later = 0, values[1:]
    for i in range(len(later)):
        gap = later[i] - values[i]
        found += (gap > low) & (gap <= high)
    return found


@micro_kernel
def _step(values: Array, widest: float, least: float) -> float:
    """The grid's: a gap that most of those up to `widest` share, or else `least` if it recurs.

    The first is found by Boyer and Moore's vote. It is 0 if there is no sign of a grid.
    """
    leader, lead, later = least, 0, values[1:]
    for i in range(len(later)):
        gap = later[i] - values[i]
        if gap <= widest:
            leader = leader if lead else gap
            lead += 2 * (abs(gap - leader) < _SAME_GAP * leader) - 1
    n_gaps = _count_gaps(values, 0.0, widest)
    low, high = (1 - _SAME_GAP) * leader, min((1 + _SAME_GAP) * leader, widest)
    if 2 * _count_gaps(values, low, high) > n_gaps:
        return leader
    return least * (_count_gaps(values, 0.0, (1 + _SAME_GAP) * least) > 2 or n_gaps < 4)


@kernel
def read_spacings(
    columns: Array, all_weights: Array, far: float, most_rows: float, n_spare: int, out: Array
) -> None:
    """Write each column's median, variance within groups, and step to `out` (3, D).

    `columns` (D, n) are sorted, with NaN last. They and their weights are overwritten. Groups are
    the finest that are all over `far` of their own deviations apart. So that they are no accident,
    they must have `n_spare` degrees of freedom, and two for each cut; or be few, and hold the
    fraction `most_rows` of the weight.
    """
    for j in range(len(columns)):
        count = _merge_repeats(columns[j], all_weights[j])
        values, weights = columns[j, :count], all_weights[j, :count]
        least, below, total = math.inf, 0.0, 0.0
        for i in range(count):
            total += weights[i]
            least = min(least, values[i] - values[i - 1]) if i else least
        for i in range(count):
            out[0, j] = values[i] if 2 * below <= total else out[0, j]
            below += weights[i]
        widest = far * least
        # No groups could be accepted with so many cuts, and counting is faster than pooling.
        while _count_gaps(values, 2 * widest, math.inf) > max(count // 3, n_spare // 2):
            widest *= 2
        while count > 1:
            # Repeats are ignored here, or whole numbers with a few tenths would seem to be groups.
            spread, _, n_cuts = _pool(values, weights[:0], widest)
            if n_cuts and far * math.sqrt(spread) > widest:
                widest = 1.1 * far * math.sqrt(spread)
                continue
            variance, fraction, _ = _pool(values, weights, widest)
            has_spare = count - 1 - n_cuts >= max(n_spare, 2 * n_cuts)
            if not n_cuts or has_spare or (fraction >= most_rows and 2 * n_cuts < n_spare):
                out[1, j], out[2, j] = variance, _step(values, widest, least)
                break
            widest *= 2
