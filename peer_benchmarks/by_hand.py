"""Models that scikit-learn lacks, beside the same algebra in vectorised NumPy."""

import warnings
from functools import partial

from asv_benchmarks import linear, own_models
from peer_benchmarks import best_time, print_head, print_row, times

OWN_MODELS = {
    "`responsibilities`, 1,000,000 x 32": own_models.Responsibilities,
    "`weighted_moments`, 1,000,000 x 16, K=32": own_models.WeightedMoments,
    "20 iterations of a Bernoulli `Family`, 200,000 x 64, K=12": own_models.BernoulliMixture,
}


def main():
    warnings.simplefilter("ignore")
    print_head("Call", "Seconds", "Lead over NumPy")
    for title, kind in OWN_MODELS.items():
        (job := kind()).prepare()
        own = best_time(job.with_fastem)
        print_row(title, f"{own:.2g}", times(best_time(job.with_numpy) / own))
    for sources in linear.OneIterationInNumPy.params:
        (ours := linear.TwentyIterations()).setup(sources)
        (theirs := linear.OneIterationInNumPy()).setup(sources)
        own = best_time(ours.time_fit) / ours.model.max_iter
        peer = best_time(partial(theirs.time_iteration, sources), least_runs=1)
        title = f"an iteration of `{type(ours.model).__name__}`, 200,000 x 64, 8 sources"
        print_row(title, f"{own:.2g}", times(peer / own))


if __name__ == "__main__":
    main()
