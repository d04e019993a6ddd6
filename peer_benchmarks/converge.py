"""The time to a converged mixture from one start, which is also drawn as docs/images/speed.png.

fastem decides for itself when to stop. A peer's EM is plain, and is charged only for the steps that
come within a margin of the lower of the two optima, at its measured time for a step.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from asv_benchmarks.workloads import TO_THE_OPTIMUM
from peer_benchmarks import alone, best_time, print_head, print_row, times
from peer_benchmarks.peers import PEERS, seconds

CHART = Path(__file__).parent.parent / "docs" / "images" / "speed.png"
COLOURS = {"fastem": "#d1495b", "oneDAL": "#5b8fb9", "scikit-learn": "#b8b8b8"}
MOST_STEPS = 1000
TIMED_STEPS = {"oneDAL": (1, 7), "scikit-learn": (1, 3)}


def converged(job, X, start):
    """fastem's seconds; the plain steps that do as well; and its final lead in nats a row."""
    model = job.estimator(start)
    own = best_time(lambda: model.fit(X), 2, least_runs=3)
    X = X.astype(float)
    score = model.score(X)
    n_parameters = (model.aic(X) + 2 * len(X) * score) / 2
    plain = np.array(job.estimator(start, tol=1e-7, max_iter=MOST_STEPS).fit(X).lower_bounds_)
    goal = min(score, plain.max()) - max(1e-4, n_parameters / 100 / len(X))
    return own, max(1, np.argmax(plain >= goal)), score - plain.max()


def step_time(name, *given):
    """A difference of two fits, so that a peer is not charged for its setting up."""
    few, many = TIMED_STEPS[name]
    longer, shorter = (seconds(PEERS[name], *given, n_steps) for n_steps in (many, few))
    return (longer - shorter) / (many - few)


def draw(timings):
    figure = Figure((8, 0.9 + 0.52 * len(timings)), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(timings))
    for number, (name, colour) in enumerate(COLOURS.items()):
        found = [each[name] for each in timings.values()]
        bars = axes.barh(places + 0.28 * (number - 1), found, 0.28, color=colour, label=name)
        axes.bar_label(bars, [f"{float(f'{each:.2g}'):,g} s" for each in found], padding=3, size=8)
    axes.set(xscale="log", xlabel="seconds to a converged Gaussian mixture, from the same start")
    axes.set_yticks(places, map(str, timings), size=9)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.margins(0.08, 0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(CHART, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder that has the real tables, as .npz files with an X")
    folder, timings = parser.parse_args().data, {}
    titles = (f"Lead over {name}" for name in TIMED_STEPS)
    print_head("Workload", "Seconds", "Plain steps", *titles, "Nats a row above plain EM")
    for job in (each for each in TO_THE_OPTIMUM if folder or not each.file):
        X = job.rows(folder)
        given = job, X, job.start(X)
        own, n_steps, gain = alone(converged, *given)
        peers = {name: n_steps * alone(step_time, name, *given) for name in TIMED_STEPS}
        timings[job] = {"fastem": own} | peers
        leads = (times(each / own) for each in peers.values())
        print_row(job, f"{own:.2g}", n_steps, *leads, f"{gain:+.4f}")
    for name in TIMED_STEPS:
        mean = statistics.geometric_mean(each[name] / each["fastem"] for each in timings.values())
        print(f"\nThe geometric mean of the leads over {name} is {mean:.0f}.")
    draw(timings)


if __name__ == "__main__":
    main()
