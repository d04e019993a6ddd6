"""A Student-t's degrees of freedom ν: its normaliser, and the M-step that estimates them.

EM's own step treats each row's precision as hidden, and is then very slow where ν is large. So the
precisions are integrated out, as in Liu and Rubin (1995), "ML estimation of the t distribution
using EM and its extensions, ECM and ECME". Each row's log density is replaced by its parabola in
η = 1 / ν, which is b η − a η² / 2 plus a constant. Then a and b add over rows as any statistics do,
and the M-step is Newton's. That form is fastem's own.
"""

import math

import numpy as np
from scipy.special import polygamma

from fastem._kernels.micro.student import Tails
from fastem._kernels.runtime.routines import routine
from fastem._models.distributions import digamma, log_gamma, trigamma
from fastem._policy import POLICY
from fastem._typing import Array

GIVEN, SHARED, EACH = range(3)  # ν is fixed, estimated for all components, or for each one


def kind_of(df: object) -> int:
    return GIVEN if not isinstance(df, str) else SHARED if df == "shared" else EACH


@routine
def tails_of(df: Array, n_features: int, most_missing: int) -> Tails:
    inverses, found = df.copy(), np.zeros((len(df), 1 + most_missing, 3))
    for k in range(len(df)):
        inverses[k], half = 1 / df[k], df[k] / 2
        for i in range(1 + most_missing):
            n = (n_features - i) / 2
            found[k, i, 0] = _log_ratio(half, n)
            found[k, i, 1] = (digamma(half + n) - digamma(half) - n / half) / 2
            found[k, i, 2] = (half * (trigamma(half + n) - trigamma(half)) + n / half) / 2
    return Tails(inverses, found)


@routine
def _log_ratio(x: float, n: float) -> float:
    """log Γ(x + n) − log Γ(x) − n log x. Where those cancel, Stirling's series serves."""
    if x < 1e4:
        return log_gamma(x + n) - log_gamma(x) - n * math.log(x)
    return (x + n - 0.5) * math.log1p(n / x) - n - n / (12 * x * (x + n))


@routine
def parabolas(slopes: Array, df: Array) -> tuple[Array, Array]:
    """The counts, and (a, b) for each component, from a pass's sums of 1, ℓ′ and ν ℓ″."""
    counts, found = np.zeros(len(df)), np.zeros((len(df), 2))
    for k in range(len(df)):
        counts[k], found[k, 0] = slopes[k, 0], -(df[k] ** 3) * (slopes[k, 2] + 2 * slopes[k, 1])
        found[k, 1] = found[k, 0] / df[k] - df[k] ** 2 * slopes[k, 1]
    return counts, found


@routine
def stepped(df: Array, sums: Array, kind: int) -> Array:
    """The top of each of the `parabolas`, or of their sum; or as near to it as one step may go."""
    if kind == GIVEN:
        return df
    found, a, b, is_shared = df.copy(), 0.0, 0.0, kind == SHARED
    for k in range(len(df) if is_shared else 0):
        a, b = a + sums[k, 0], b + sums[k, 1]
    for k in range(len(df)):
        if not is_shared:
            a, b = sums[k, 0], sums[k, 1]
        inverse, most = 1 / df[0 if is_shared else k], float(POLICY.most_df_step)
        slope = b - a * inverse
        reach = inverse * (most - 1 if slope > 0 else 1 - 1 / most)
        inverse += slope / max(a, abs(slope) / reach, 1e-300)
        found[k] = min(max(1 / inverse, float(POLICY.least_df)), float(POLICY.most_df))
    return found


def expected_parabolas(df: Array, n_features: int) -> Array:
    """For one row of each component, on average. So a is Fisher's information about η.

    Lange, Little and Taylor (1989), "Robust statistical modeling using the t distribution".
    """
    own = np.minimum(df, 1000)  # it is level from there, and its terms would cancel
    both = own + n_features
    information = (polygamma(1, own / 2) - polygamma(1, both / 2)) / 4
    information -= n_features * (both + 4) / (2 * own * both * (both + 2))
    return (own**4 * information * [np.ones(len(df)), 1 / df]).T
