"""Every constant that decides which answer a user gets, and the reason for each.

Constants that only affect speed or rounding stay beside their code. All of these are read when they
are used, so a benchmark can vary one with `unittest.mock.patch.dict(vars(POLICY), name=value)`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    # Floors

    # scikit-learn's `reg_covar`, which "auto" scales down for features of small variance.
    variance_floor: float = 1e-6
    # Noise below this fraction of a feature's variance is lost when the signal is subtracted.
    noise_floor: float = 1e-12
    # Within one state of a source of variance 1. It keeps the state's precision finite.
    source_variance_floor: float = 1e-10
    # Beyond this many joint states, mean field is over four times faster than exact inference.
    most_exact_states: int = 256

    # Collapse

    # A covariance needs this much more weight than the dimensions it must span, counted in rows.
    spare_rows: float = 0.5
    # A direction is flat once the floor makes up this fraction of its variance.
    flat_fraction: float = 0.9
    # A short run ends before a collapse is complete, so a start is suspected much sooner.
    suspect_fraction: float = 0.1
    # Nats for each row and flat feature. Shrinking onto the floor gains about half as many.
    collapse_penalty: float = 15
    # A flat component with more rows than this is a real point mass, and pays no penalty.
    point_mass_rows: int = 200

    # The rows that a start sees

    # Up to this many rows are sorted and merged, so that weights and copies give the same start.
    # A start's luck matters most on few rows, and sorting many by value is slow.
    most_rows_to_merge: int = 500
    # A sample of chunked data has this many rows, or this many cells if that is fewer: 64 MiB.
    chunked_sample_rows: int = 2**17
    chunked_sample_cells: int = 2**23
    # A rough look at the clusters needs this many rows for each, and this many in all.
    pilot_rows_per_cluster: int = 32
    least_pilot_rows: int = 1024
    # This many rows place a centre to a tenth of a deviation. A smaller sample would save nothing.
    sample_rows_per_cluster: int = 128
    least_sample_rows: int = 4096

    # The local search of k-means

    # These two bound the search's cost. A few of Lloyd's steps show whether a move helped.
    search_rounds: int = 20
    search_steps: int = 10
    # Finding a missed cluster gains about one cluster's inertia. Under this fraction of that, a
    # round has found nothing, and the next one moves `search_shrinkage` as many centres.
    search_least_gain: float = 0.02
    search_shrinkage: float = 2 / 3
    # The first round moves a few centres, and more where there are more to be misplaced.
    search_first_moves: int = 4
    search_clusters_per_move: int = 10
    # A new centre starts this far towards an outlying row: enough to part it from its parent.
    search_split_step: float = 0.1

    # Splitting rows among a mixture's components: scikit-learn's limits for k-means.
    split_steps: int = 300
    split_tol: float = 1e-4

    # Short runs from candidate starts

    # The candidates may cost as many rows' work as this many fits, plus a few milliseconds' worth
    # of multiply-adds. More than `most_candidates` seldom finds a better optimum.
    candidate_budget: float = 1.5
    free_work: float = 1.6e8
    most_candidates: int = 8
    # A tiny problem has few optima. It gets 2K − 3 candidates, and one more for this many rows.
    rows_per_extra_candidate: int = 500
    # A covariance needs more rows than a centre does, and at least two for each parameter.
    candidate_rows_per_component: int = 256
    # EM will move the cells anyway, so k-means need not converge.
    candidate_split_steps: int = 10
    # Candidates only have to be ranked. The winner then takes as many steps again, more finely.
    candidate_steps: int = 20
    candidate_tol: float = 1e-3
    winner_tol: float = 1e-5
    # Nats a row. Within this the earlier candidate wins, so that rounding reorders no components.
    candidate_tie: float = 1e-4
    # When this many candidates tie for the lead, more would find the same optimum.
    enough_agreeing: int = 4
    # The spread within clusters depends on the units of the clustering, so it is found twice.
    unit_rounds: int = 2
    # The deviation of the log of a random candidate's variances: enough to change what leads.
    unit_stretch: float = 2
    # If a winner's collapse penalty grows by more than this factor, its lead came from a collapse.
    collapse_growth: float = 1.1

    # Filling missing values before a start

    # Spare components keep the filled values within the true clusters. Each needs a few rows.
    filling_components_per_cluster: int = 3
    filling_rows_per_component: int = 4
    # Small components would collapse without a high floor, a fraction of each feature's variance.
    filling_floor: float = 1e-3
    # The filled values serve only the start, so a rough fit will do.
    filling_steps: int = 20
    filling_tol: float = 1e-2
    # An automatic prior needs the covariance of incomplete rows, to about a percent.
    prior_steps: int = 50
    prior_tol: float = 1e-5

    # The linear models' starts

    # Filled values make PPCA's closed form rough, and a little EM mends it.
    ppca_steps: int = 20
    ppca_tol: float = 1e-3
    # The rows from which a cell's subspace is found: this many, or more for many sources.
    subspace_rows: int = 512
    subspace_rows_per_source: int = 20
    # With as many sources as features, any noise fits. This fraction of the least variance is
    # neither so small that EM stalls, nor so large that it hides a source.
    free_noise_fraction: float = 0.02
    # A column of zeros would stay so for ever, so none starts below this fraction of the noise.
    least_signal: float = 0.01
    # FastICA only has to land in the right basin, which EM then descends.
    ica_rows: int = 20_000
    ica_steps: int = 100
    ica_tol: float = 1e-3
    # Likewise for each source's own mixture. The floor keeps a state from starting as a spike.
    source_rows: int = 4096
    source_steps: int = 50
    source_tol: float = 1e-4
    source_floor: float = 1e-3

    # Annealed soft k-means

    # Where β times the data's squared reach is below this, no rows can be told apart.
    least_stiffness: float = 1e-3
    # Merged centres would never part, so between stages they get this many deviations of noise.
    annealing_jitter: float = 0.1

    # The search over sizes

    # If `tol` is a number, starts are ranked at this one, and only the best goes on to the user's.
    ranking_tol: float = 1e-4
    # Besides a fresh start, a size gets this many that split components of the size before.
    n_split_starts: int = 2
    # One Gaussian needs EM only if values are missing, and then only to show what is flat.
    whole_fit_steps: int = 20

    # Convergence, for `tol="auto"`

    # A gain is negligible below the largest of these. P / 100 nats is a seventh of a standard error
    # in each parameter. Half a nat, which the manual promises, is a whole one in one parameter;
    # a fifth of that is used, since few rows make wide plateaus and cheap steps.
    negligible_nats: float = 0.1
    nats_per_parameter: float = 0.01
    nats_per_row: float = 1e-5
    # What remains can only be estimated, so the estimate must be this many times smaller.
    convergence_margin: float = 30
    # What remains is taken to be this many times a plain step's gain. With the margin, that allows
    # for over a thousand steps whose gains do not shrink at all.
    plain_horizon: float = 40
    # An EM step this many times smaller than the tolerance ends a fit, whatever came before it.
    still_horizon: float = 1e4
    # Factor analysis of complete rows stops when its slope in every log variance is below this.
    factor_slope: float = 1e-5
    # The number that stands for "auto" in scikit-learn's own loop, as a gain for each row.
    plain_tol: float = 1e-7

    # Acceleration

    # More moves than this make no fit shorter, since the curvature changes along the way.
    remembered_moves: int = 12
    # A very large model remembers fewer, so that they take at most 256 MiB, or else just one.
    remembered_numbers: int = 2**25
    # The EM step is lengthened at most this much in directions whose curvature is not yet known.
    most_stretch: float = 3
    # Where the bound curves upwards, the next move includes the last one this many times.
    plateau_growth: float = 2
    # A move that lowers the bound is tried once more, with this fraction of what it added to EM's.
    retry_fraction: float = 0.25
    # A move keeps this fraction of each count and variance, so that it cannot rush into a collapse.
    least_kept: float = 0.5
    most_halvings: int = 6
    # An inexact step that lowers the bound is cut by `retry_fraction`. Shorter steps than this
    # many cuts give would only creep up to a point where some row's q jumps.
    most_shortenings: int = 3
    # SQUAREM's longest leap grows by this factor when it succeeds, and shrinks when it fails.
    squarem_growth: float = 4

    # Samples first

    # Each sample is this many times larger than the last, so that all cost little more than one.
    ladder_ratio: int = 4
    # With fewer rows for each parameter, a sample leads to optima of its own.
    rows_per_parameter: int = 20
    # With fewer than this, its curvature is too unlike the whole's for a correction to pay.
    corrected_rows_per_parameter: int = 50
    # A component is drawn as if it had at least this fraction of an equal weight.
    least_sampled_fraction: float = 0.25
    # A sample's `tol` is this fraction of its sampling error, which is about P / n nats a row.
    sample_tol: float = 1 / 16
    sample_steps: int = 100
    # A corrected sample is followed for this many steps, or until it has gained as much as this
    # many plain steps would. Further on it leads to optima of its own.
    corrected_steps: int = 16
    corrected_reach: float = 20
    # It is given up once the whole has this often gained under `retry_fraction` of what it did.
    most_letdowns: int = 2
    # Steps in float32 are checked in float64 this often, which is when a callback hears of them.
    float32_steps: int = 32

    # Stepwise EM

    # The running statistics remember at least this many rows, however small the batches are.
    least_memory: int = 500
    # They also remember this many of the smallest component's rows, for each dimension that it
    # spans, so that it does not collapse; unless it has under `dead_fraction` of an equal weight.
    surviving_rows: int = 10
    dead_fraction: float = 0.003
    # The memory grows as a power of the rows seen. Convergence needs one over ½ (Cappé and
    # Moulines 2009). Where an average removes the noise, a lower one leaves a poor start sooner.
    memory_power: float = 0.6
    averaged_memory_power: float = 0.3
    # That average weights rows by a power of their place, so it spans about the last fifth.
    averaging_power: int = 5


POLICY = Policy()


def pilot_size(n_clusters: int) -> int:
    return max(POLICY.least_pilot_rows, POLICY.pilot_rows_per_cluster * n_clusters)
