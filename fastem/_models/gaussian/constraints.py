"""Covariances Σₖ = λₖ Dₖ Aₖ Dₖᵀ that share their volume λ, their shape A or their orientation D.

A code such as VEV says of each, in that order, whether it is Equal, Varies or is the Identity. The
M-steps are those of Celeux and Govaert (1995), "Gaussian parsimonious clustering models". Each
takes the components' own covariances, and applies one rule of sharing: to them as they are, or to
their variances along some axes.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import sum_of
from fastem._models.gaussian.axes import from_axes, principal_axes, sweep, to_axes
from fastem._models.gaussian.blocks import (
    blend,
    copy_block,
    diagonal,
    factor,
    log_determinant,
    owner,
    precision,
)
from fastem._policy import POLICY
from fastem._typing import Array

NOTHING, VOLUME, ALL_BUT_VOLUME, EVERYTHING = range(4)
NO_AXES, OWN_AXES, COMMON_AXES = range(3)


class Constraint(NamedTuple):
    shared: int
    axes: int


# VII, VVI, EEE and VVV need none, since their layouts can hold nothing else.
CONSTRAINTS = {
    "EII": Constraint(EVERYTHING, NO_AXES),
    "EEI": Constraint(EVERYTHING, NO_AXES),
    "VEI": Constraint(ALL_BUT_VOLUME, NO_AXES),
    "EVI": Constraint(VOLUME, NO_AXES),
    "VEE": Constraint(ALL_BUT_VOLUME, NO_AXES),
    "EVE": Constraint(VOLUME, COMMON_AXES),
    "VVE": Constraint(NOTHING, COMMON_AXES),
    "EEV": Constraint(EVERYTHING, OWN_AXES),
    "VEV": Constraint(ALL_BUT_VOLUME, OWN_AXES),
    "EVV": Constraint(VOLUME, NO_AXES),
}


@functools.lru_cache(maxsize=1024)
def count_free(code: str, n_components: int, n_features: int) -> int:
    """The free parameters of all the covariances."""
    sizes = 1, n_features - 1, math.comb(n_features, 2)
    copies = {"I": 0, "E": 1, "V": n_components}
    return sum(size * copies[letter] for size, letter in zip(sizes, code, strict=True))


def simplest_code(code: str, n_components: int, n_features: int) -> str:
    """One component shares all with itself, and one feature has no shape or orientation."""
    code = code.replace("V", "E") if n_components == 1 else code
    return code[0] + "II" if n_features == 1 else code


def is_nested(inner: str, outer: str) -> bool:
    """Whether all covariances that meet the first code meet the second too."""
    return all("IEV".index(a) <= "IEV".index(b) for a, b in zip(inner, outer, strict=True))


@routine
def likeliest_under(
    constraint: Constraint, covariances: Array, counts: Array, earlier: Array
) -> Array:
    """The likeliest stack that meets the constraint, for components that have these covariances.

    Common axes are only a local optimum, which is sought from those of any `earlier` stack.
    """
    shares, total = counts.copy(), sum_of(counts)
    for k in range(len(shares)):
        shares[k] /= total
    if constraint.axes == NO_AXES:
        return _sharing(constraint.shared, covariances, shares)
    if constraint.axes == OWN_AXES:
        variances, axes = _own_axes(covariances)
    else:
        variances, axes = _common_axes(constraint.shared, covariances, shares, earlier)
    found, variances = np.zeros(covariances.shape), _sharing(constraint.shared, variances, shares)
    for k in range(len(found)):
        from_axes(variances[k], axes[owner(axes, k)], found[k])
    return found


# The rules of sharing. Each serves a stack of matrices, and one of variances.


@jitable
def _sharing(shared: int, stack: Array, shares: Array) -> Array:
    found = stack.copy()
    if shared == VOLUME:
        _equalise_volumes(found, shares)
    elif shared == ALL_BUT_VOLUME:
        _make_proportional(found, shares)
    elif shared == EVERYTHING:
        _pool(found, shares)
    return found


@jitable
def _pool(stack: Array, shares: Array) -> None:
    mean = _total(stack, shares)
    for k in range(len(stack)):
        copy_block(mean, stack[k])


@jitable
def _equalise_volumes(stack: Array, shares: Array) -> None:
    volumes, mean = _volumes(stack), 0.0
    for k in range(len(stack)):
        mean += shares[k] * volumes[k]
    for k in range(len(stack)):
        blend(stack[k], mean / volumes[k], stack[k], 0.0)


@jitable
def _make_proportional(stack: Array, shares: Array) -> None:
    """The best shape for the volumes, and the best volumes for the shape, by turns."""
    (size, height, width), weights = stack.shape, shares.copy()
    volumes, root, shape = np.zeros(size), np.zeros((height, width)), stack[0]
    for _ in range(POLICY.most_sharing_steps):
        shape, change = _total(stack, weights), 0.0
        if not factor(shape, root):
            break
        inverse = precision(root)
        for k in range(size):
            volume = 1e-300
            for i in range(height):
                for j in range(width):
                    volume += stack[k, i, j] * inverse[i, j] / height
            change = max(change, abs(volumes[k] / volume - 1))
            volumes[k], weights[k] = volume, shares[k] / volume
        if not change > POLICY.volume_tol:
            break
    for k in range(size):
        blend(stack[k], 0.0, shape, volumes[k])


@jitable
def _total(stack: Array, weights: Array) -> Array:
    found = np.zeros(stack.shape[1:])
    for k in range(len(stack)):
        blend(found, 1.0, stack[k], weights[k])
    return found


@jitable
def _volumes(stack: Array) -> Array:
    """The geometric mean of each one's eigenvalues; or 0, if it is singular."""
    found, root = np.zeros(len(stack)), np.zeros(stack.shape[1:])
    for k in range(len(stack)):
        if factor(stack[k], root):
            found[k] = math.exp(-2 * log_determinant(root, 1))
    return found


# The axes, as a stack, with the variances (K, D, 1) along them.


@jitable
def _own_axes(covariances: Array) -> tuple[Array, Array]:
    """Each component's longest axis is matched with the others' longest, and so on."""
    size, n_features, _ = covariances.shape
    variances, axes = np.zeros((size, n_features, 1)), np.zeros(covariances.shape)
    for k in range(size):
        values, vectors = principal_axes(covariances[k])
        copy_block(vectors, axes[k])
        for i in range(n_features):
            variances[k, i, 0] = values[i]
    return variances, axes


@jitable
def _common_axes(
    shared: int, covariances: Array, shares: Array, earlier: Array
) -> tuple[Array, Array]:
    """Compare Browne and McNicholas (2014), "Estimating common principal components in high
    dimensions". Their steps shrink with the ratio of the variances, and rotations' do not.
    """
    axes, weights = np.zeros((1, *covariances.shape[1:])), shares.copy()
    # Any sum of earlier covariances has their axes, unless two of its variances happen to tie.
    for k in range(len(earlier)):
        weights[k] *= math.sqrt(2.0 + k)
    start = _total(earlier if len(earlier) else covariances, weights)
    copy_block(principal_axes(start)[1], axes[0])
    turned, weights, tol = np.zeros(covariances.shape), shares.copy(), POLICY.axes_tol
    for k in range(len(turned)):
        to_axes(covariances[k], axes[0], turned[k])
    for _ in range(POLICY.most_sharing_steps):
        if shared == VOLUME:  # a large component then has more say
            volumes = _volumes(_diagonals(turned))
            for k in range(len(weights)):
                weights[k] = shares[k] * volumes[k]
        total = sum_of(weights)
        gain = sweep(turned, weights, axes[0], tol * total / axes.size) / total
        if not gain > tol:
            break
        # The next M-step goes on from here, so those that are far from the end need not reach it.
        tol = max(tol, POLICY.axes_fraction * min(gain, 1.0) * (len(earlier) > 0))
    return _diagonals(turned), axes


@jitable
def _diagonals(stack: Array) -> Array:
    found = np.zeros((len(stack), stack.shape[1], 1))
    for k in range(len(stack)):
        for i in range(stack.shape[1]):
            found[k, i, 0] = diagonal(stack[k], i)
    return found
