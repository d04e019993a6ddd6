"""Moving a component from where it is least needed to where another would best be split.

EM cannot do that by itself. The idea is from Ueda, Nakano, Ghahramani and Hinton (2000), "SMEM
algorithm for mixture models". The ways of splitting and of ranking moves are fastem's own. All of
them work on the rows' labels, so they serve any kind of component.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastem._kernels.micro.draws import Draws, draw_index, uniform
from fastem._kernels.runtime.references import by_reference
from fastem._kernels.runtime.routines import jitable, routine
from fastem._kernels.runtime.vectors import (
    argmax,
    dot,
    integers,
    mean_logs,
    plus,
    sum_of,
    sums_by_label,
    take,
    take_values,
)
from fastem._policy import POLICY
from fastem._starts.trials import Sample, Trial, better
from fastem._starts.whitening import whitened
from fastem._typing import Array

_TRACE = 1e-30  # of responsibility, which even float32 can hold
_ROUNDING = 1e-7  # what is left of a row's density without the components that own it


@by_reference
class _Drawn(NamedTuple):
    """What a mixture says of the rows."""

    table: Array  # the responsibilities
    evidence: Array
    labels: Array  # drawn by those odds. The likeliest labels would erase the overlaps.


@jitable
def split_and_merge(fitter: Any, sample: Sample, best: Trial) -> Trial:
    """Go on until a few rounds of moves in a row have failed, or no move is worth trying."""
    # Further rounds split in other directions, of which one feature has none.
    n_failures, n_rounds = 0, POLICY.move_rounds if sample.X.shape[1] > 1 else 1
    while n_failures < n_rounds and sample.steps_left[0] > 0:
        best, has_gained, has_tried = fitter.guarded(try_moves, sample, best)
        n_failures = 0 if has_gained else n_failures + 1 if has_tried else n_rounds
    return best


@jitable
def try_moves(fitter: Any, sample: Sample, best: Trial) -> tuple[Trial, bool, bool]:
    """One round. Also say whether a move gained, and whether any was worth trying."""
    drawn = _draw(fitter, sample, best.params)
    joining = _joining_costs(fitter, sample, drawn, _neighbours(drawn, sample.weights))
    is_moved, gains = _splits(fitter, sample, drawn)
    promise = _promise(costs_of_loss(drawn.table, sample.weights), joining, gains)
    for n_tried in range(POLICY.moves_each_round):
        labels = _next_move(promise, drawn, is_moved, sample.draws)
        if len(labels) == 0 or sample.steps_left[0] <= 0:
            return best, False, n_tried > 0
        found, has_gained = better(fitter, sample, best, labels)
        if has_gained:
            return found, True, True
    return best, False, True


@jitable
def _draw(fitter: Any, sample: Sample, params: Any) -> _Drawn:
    sample.steps_left[0] -= 2
    table, evidence = fitter.infer(params)
    return _Drawn(table, evidence, _labels(table, sample.draws))


@routine
def _labels(table: Array, draws: Draws) -> Array:
    labels = integers(len(table))
    for i in range(len(table)):
        labels[i] = draw_index(table[i], draws)
    return labels


@routine
def _promise(losing: Array, joining: Array, gains: Array) -> Array:
    """For each component to remove, and then each to split. Its rows are shared out or joined."""
    size = len(gains)
    promise = np.zeros(size * size)
    for removed in range(size):
        # Without the last factor, rounding would choose between two neighbours.
        cost = min(losing[removed], joining[removed]) * (1 + 1e-3 * removed / size / size)
        for split in range(size):
            if split != removed:
                promise[removed * size + split] = max(gains[split], 1e-6) / max(cost, 1e-6)
    return promise


@routine
def _next_move(promise: Array, drawn: _Drawn, is_moved: Array, draws: Draws) -> Array:
    """Labels for the most promising move, which is struck off; or none, if it promises little."""
    size, place = drawn.table.shape[1], argmax(promise)
    if not promise[place] >= POLICY.least_promise:
        return integers(0)
    promise[place], removed, split = 0, place // size, place % size
    labels, odds = drawn.labels.copy(), np.zeros(size)
    for i in range(len(labels)):
        if labels[i] == removed:
            for k in range(size):
                odds[k] = (drawn.table[i, k] + _TRACE) * (k != removed)
            labels[i] = draw_index(odds, draws)
        labels[i] = removed if (labels[i] == split) & (is_moved[i] > 0) else labels[i]
    return labels


@routine
def costs_of_loss(table: Array, weights: Array) -> Array:
    """What each component's loss would cost a row, if the others kept their shapes."""
    (n_rows, size), total = table.shape, sum_of(weights)
    costs, rest = np.zeros(size), np.zeros(n_rows)
    for k in range(size):
        for i in range(n_rows):
            rest[i] = max(1 - table[i, k], _ROUNDING)
        costs[k] = math.log(dot(weights, rest) / total) - mean_logs(rest, weights, total)
    return costs


@routine
def _neighbours(drawn: _Drawn, weights: Array) -> Array:
    """For each component, the one that most of its rows would choose next."""
    table, size = drawn.table, drawn.table.shape[1]
    votes, partners = np.zeros((size, size)), integers(size)
    for i in range(len(table)):
        own, second, odds = drawn.labels[i], 0, 0.0
        for k in range(size):
            is_likelier = (k != own) & (table[i, k] > odds)
            second, odds = k if is_likelier else second, table[i, k] if is_likelier else odds
        votes[own, second] += weights[i]
    for k in range(size):
        votes[k, k] = -1
        partners[k] = argmax(votes[k])
    return partners


@jitable
def _splits(fitter: Any, sample: Sample, now: _Drawn) -> tuple[Array, Array]:
    """Which half of its component each row would go to, and what each split would gain a row.

    All the halves are fitted at once. A split's gain is what would be lost if it alone were undone.
    """
    size, halves = sample.size, _halves(sample, now.labels)
    if not sample.is_built_in:  # so a guess must do
        return _parted(halves, size)[0], _guessed_gains(sample, now.labels)
    halved = fitter.run(halves, 2 * size, POLICY.halving_steps, -math.inf)
    sample.steps_left[0] -= 2 * sample.build_steps + POLICY.halving_steps + halved.n_steps
    drawn = _draw(fitter, sample, halved.params)
    is_moved, wholes, partners = _parted(drawn.labels, size)
    noise = fitter.noise(wholes, size)
    if sample.is_fitted:
        return is_moved, plus(_joining_costs(fitter, sample, drawn, partners), -1.0, noise)
    # Beside a component that was only built, any split would seem to gain. Beside the fitted one,
    # its halves' few steps may hide a gain.
    everyone, guesses = _pairs(drawn.labels, partners)[0], _guessed_gains(sample, wholes)
    gains = _costs(drawn, partners, sample.weights, everyone, now.table, now.evidence)
    for k in range(size):
        gains[k] = max(gains[k] - noise[k], POLICY.hidden_gain * guesses[k])
    return is_moved, gains


@routine
def _guessed_gains(sample: Sample, labels: Array) -> Array:
    gains, total = sums_by_label(labels, sample.weights, sample.size), sum_of(sample.weights)
    for k in range(len(gains)):
        gains[k] *= uniform(sample.draws) / total
    return gains


@routine
def _parted(halves: Array, size: int) -> tuple[Array, Array, Array]:
    """Whether each row is in a second half, its whole component, and each one's second half."""
    is_moved, wholes, partners = integers(len(halves)), integers(len(halves)), integers(size)
    for i in range(len(halves)):
        is_moved[i] = halves[i] >= size
        wholes[i] = halves[i] - size * is_moved[i]
    for k in range(size):
        partners[k] = k + size
    return is_moved, wholes, partners


@routine
def _halves(sample: Sample, labels: Array) -> Array:
    """Cut each component's rows in two: through their mean, or so as to part an outlying row."""
    halves = labels.copy()
    for k in range(sample.size):
        members = _members(labels, k, k)
        if len(members) < 2:
            continue
        weights = take_values(sample.weights, members)
        Z = whitened(take(sample.X, members), weights, integers(len(members)), 1, sample.block)
        is_outlying = uniform(sample.draws) < POLICY.outlying_splits
        for i in range(len(members) if is_outlying else 0):
            square = dot(Z[i], Z[i])
            weights[i] *= square * square * square
        row = Z[draw_index(weights, sample.draws)]
        cut = is_outlying * POLICY.outlying_cut * dot(row, row)
        for i in range(len(members)):
            halves[members[i]] += sample.size * (dot(Z[i], row) > cut)
    return halves


@jitable
def _members(labels: Array, first: int, second: int) -> Array:
    """The indices of the rows that have either label."""
    found, count = integers(len(labels)), 0
    for i in range(len(labels)):
        found[count], count = i, count + ((labels[i] == first) | (labels[i] == second))
    return found[:count]


@jitable
def _joining_costs(fitter: Any, sample: Sample, drawn: _Drawn, partners: Array) -> Array:
    """What it would cost a row to make each of the first components one with its partner."""
    sample.steps_left[0] -= sample.build_steps + 1
    indices, owners = _pairs(drawn.labels, partners)
    table, evidence = fitter.infer(fitter.build(indices, owners, len(partners)))
    return _costs(drawn, partners, sample.weights, indices, table, evidence)


@routine
def _pairs(labels: Array, partners: Array) -> tuple[Array, Array]:
    """The rows of each pair in turn, and the pair's number."""
    n_copies = 0
    for k in range(len(partners)):
        for i in range(len(labels)):
            n_copies += (labels[i] == k) | (labels[i] == partners[k])
    indices, owners, at = integers(n_copies), integers(n_copies), 0
    for k in range(len(partners)):
        members = _members(labels, k, partners[k])
        for i in range(len(members)):
            indices[at + i], owners[at + i] = members[i], k
        at += len(members)
    return indices, owners


@routine
def _costs(
    drawn: _Drawn, partners: Array, weights: Array, indices: Array, table: Array, evidence: Array
) -> Array:
    """From the responsibilities and the evidence of a mixture of all the joined pairs."""
    total, costs = sum_of(weights), np.zeros(len(partners))
    # A row may be in several pairs, which made every joined weight this many times too small.
    n_copies = sum_of(take_values(weights, indices)) / total
    ratios, densities = np.zeros(len(weights)), np.zeros(len(weights))
    for i in range(len(weights)):
        ratios[i] = math.exp(min(evidence[i] - drawn.evidence[i], 30.0)) * n_copies
    for k in range(len(partners)):
        for i in range(len(weights)):
            rest = max(1 - drawn.table[i, k] - drawn.table[i, partners[k]], _ROUNDING)
            densities[i] = table[i, k] * ratios[i] + rest
        costs[k] = -mean_logs(densities, weights, total)
    return costs
