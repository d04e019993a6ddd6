"""The family of the saved `FamilyMixture`. Pickles name this module, so it must stay."""

import math
from typing import NamedTuple

import numpy as np

import fastem


class Coins(NamedTuple):
    heads: np.ndarray


def log_density(x, k, params):
    total = 0.0
    for j in range(len(x)):
        total += math.log(params.heads[k, j] if x[j] > 0 else 1 - params.heads[k, j])
    return total


def statistics(x, out):
    for j in range(len(x)):
        out[j] = x[j] > 0


def n_statistics(n_features):
    return n_features


def m_step(counts, averages, params):
    return Coins(averages.clip(1e-6, 1 - 1e-6))


COINS = fastem.Family(log_density, statistics, n_statistics, m_step)
