"""Twenty iterations from one start, in fastem and every peer that is installed."""

import statistics

from asv_benchmarks.workloads import SAME_STEPS
from peer_benchmarks import alone, print_head, print_row, times
from peer_benchmarks.peers import PEERS, fastest, in_fastem, seconds

N_STEPS = 20


def race(job, X):
    """fastem's seconds, and its lead over each peer."""
    given = job, X, job.start(X), N_STEPS
    own = alone(seconds, in_fastem, *given)
    return own, {name: alone(seconds, peer, *given) / own for name, peer in PEERS.items()}


def main():
    print_head("Workload", "Seconds", "Lead", "Over", "Lead over scikit-learn")
    least = []
    for job in SAME_STEPS:
        own, leads = race(job, job.rows())
        least.append(leads[rival := fastest(leads)])
        print_row(job, f"{own:.2g}", times(least[-1]), rival, times(leads["scikit-learn"]))
    print(f"\nThe geometric mean of the leads is {statistics.geometric_mean(least):.1f}.")


if __name__ == "__main__":
    main()
