"""Many small fits, and single rows, beside scikit-learn's."""

import warnings
from functools import partial

from sklearn import mixture
from sklearn.base import clone

import fastem
from asv_benchmarks.small import ManyFits, OneRow
from asv_benchmarks.workloads import MANY_FIT_SIZES
from peer_benchmarks import best_time, print_head, print_row, times


def compare(title, ours, theirs):
    own, peer = best_time(ours, 0.5), best_time(theirs, 0.5)
    print_row(title, f"{own * 1e3:.3g}", times(peer / own))


def fit_each(model, tables):
    return [clone(model).fit(X) for X in tables]


def main():
    warnings.simplefilter("ignore")
    print_head("Call", "Milliseconds", "Lead")
    for size in MANY_FIT_SIZES:
        (many := ManyFits()).setup(size)
        loop = partial(fit_each, mixture.GaussianMixture(size[2], random_state=0), many.tables)
        title = "`fit_many`, 500 tables of {:,} x {}, K={}".format(*size)
        compare(title, partial(many.time_500_tables, size), loop)
    for name in OneRow.params:
        (one := OneRow()).setup(name)
        dense = one.model.to_mixture() if hasattr(one.model, "to_mixture") else one.model
        theirs = partial(fastem.to_sklearn(dense).predict, one.row)
        compare(f"`predict` of one row, {name}", partial(one.time_predict, name), theirs)


if __name__ == "__main__":
    main()
