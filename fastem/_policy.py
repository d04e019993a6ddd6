"""Every constant that decides which answer a user gets, and the reason for each.

Constants that only affect speed or rounding stay beside their code. A benchmark can vary one of
these with `unittest.mock.patch.dict(vars(POLICY), name=value)`. It must do so before its first fit,
since compiled code keeps the values that it was compiled with.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    # The scale within clusters

    # A gap of this many deviations parts two groups. Their means are then about twelve apart.
    far_gap: float = 6
    # Groups are no accident if they hold this fraction of the rows, or this many spare values.
    grouped_fraction: float = 0.8
    grouped_spare_values: int = 8
    # A column keeps its own variance unless that is this many times the variance within groups.
    split_ratio: float = 2
    # The estimate looks at this many rows, or for a wide table at this many cells.
    most_scale_rows: int = 1024
    least_scale_rows: int = 128
    scale_cells: int = 2**16
    # Fewer rows than this may lie on a grid, or far from one more row, by chance.
    least_grid_rows: int = 20

    # Floors

    # scikit-learn's `reg_covar`, which "auto" scales down for features of small variance.
    variance_floor: float = 1e-6
    # Noise below this fraction of a feature's variance is lost when the signal is subtracted.
    noise_floor: float = 1e-12
    # That is of its variance within clusters. Where one subspace must hold them all, it is of at
    # least this fraction of the whole variance, which leaves the noise its last digit or two.
    least_resolved: float = 1e-3
    # Within one state of a source of variance 1. It keeps the state's precision finite.
    source_variance_floor: float = 1e-10
    # Beyond this many joint states, mean field is over four times faster than exact inference.
    most_exact_states: int = 256
    # If a state has under this fraction of its source's variance, short rows are also scored by a
    # search that keeps this many joint states.
    narrow_state: float = 0.05
    beam_width: int = 32

    # Collapse

    # Rounding is allowed for in variances of up to this many times its own. With 6, spikes on a
    # grid would still be as likely as one wide component. With more, ordinary fits would change.
    rounding_reach: float = 8
    # The floor is not charged for while it makes up less than this fraction of a covariance.
    free_floor: float = 1e-3
    # A component with under this many rows for each dimension, and as many more, may be weak.
    small_rows: int = 10
    # It is so if some variance is under its spare rows to minus this power, beside the others'.
    thinness_power: float = 4
    # Spare rows are those beyond this many for each dimension. With fewer, a covariance fits each
    # of its rows about equally well, however wild one is.
    rows_per_dimension: float = 1.49
    # A cell needs this many rows more than the dimensions that it must span.
    spare_rows: float = 0.5

    # Covariances that share a shape or an orientation

    # Their M-steps iterate until the axes gain under this many nats a row, or no volume changes by
    # this fraction; but at most this often, since the next M-step goes on from the same axes.
    axes_tol: float = 1e-9
    volume_tol: float = 1e-7
    # Within a run the axes also stop at this fraction of what their first turn gained.
    axes_fraction: float = 0.01
    most_sharing_steps: int = 100

    # Student-t components

    # With fewer degrees of freedom, a component could collapse onto any one of a few dozen rows.
    least_df: float = 0.5
    # With this many it falls short of a Gaussian by D (D + 2) / 4e8 nats a row, which is nothing.
    most_df: float = 10_000
    # A start has this many, so that far rows have little say in its first steps.
    first_df: float = 3
    # A search keeps to that on fewer rows than this, where it would find spikes with long tails.
    least_df_rows: int = 100
    # A start's cells each take steps alone, or their tails would hide one another: at most this
    # many, and until every variance keeps this fraction of its last value.
    discounting_steps: int = 12
    settled_variance: float = 0.8
    # Newton's step changes them by at most this factor, within which it does not overshoot.
    most_df_step: float = 2
    # For k-means, each feature is cut off where this fraction of its weight lies beyond.
    clipped_fraction: float = 0.025

    # Latent classes

    # No probability or Poisson rate is less. So no row is impossible, and EM can revive either.
    least_probability: float = 1e-8
    # A column is an identifier if it has this many rows, and a category for this fraction of them.
    least_identifier_rows: int = 20
    identifier_fraction: float = 0.8
    # For a start, each category is a random point in this many dimensions.
    category_dimensions: int = 16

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
    # To show a sample which rows are remote, this many centres are enough.
    most_pilot_clusters: int = 128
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

    # The search for a codebook

    # It replaces the local search where one step on the sample takes this many multiply-adds.
    codebook_work: float = 5e7
    # It starts on a sample if there are more rows than this for each cluster.
    most_codebook_rows_each: int = 512
    # Each round renews stale candidates, and then takes a few sweeps. Late rounds cost little.
    codebook_rounds: int = 100
    codebook_sweeps: int = 5
    # A centre's step is taken to change a margin by this over the root of the rows' dimension, but
    # by no less than the next; or than the last, for all the centres that are no candidates.
    travel_effect: float = 2
    least_travel_effect: float = 0.25
    least_stranger_effect: float = 0.5
    # After these rounds only a part of a row's pull is allowed for, which ends a slow drift sooner.
    full_pull_rounds: int = 4
    late_pull: float = 0.5
    # Clusters are merged and split this often if over `few_moves` of them move; and then, up to a
    # most, while some split gains `clear_move` times what its merge costs.
    usual_regroupings: int = 3
    most_regroupings: int = 25
    few_moves: float = 0.01
    clear_move: float = 2
    # Missed clusters are then sought in this fraction of the rows, the most doubtful. Those are put
    # in about that fraction of K groups, which take this many steps; and at most this often.
    stray_fraction: float = 1 / 16
    stray_steps: int = 10
    stray_tries: int = 2
    # A group has only some of its cluster's rows, so its gain beyond chance will grow. That is not
    # so in few dimensions, where doubtful rows merely lie between clusters.
    stray_growth_per_dimension: float = 0.25
    most_stray_growth: float = 4
    # In under this many dimensions a merge is charged a part of its cost, which rises by steps.
    undiscounted_dimension: float = 30
    least_discount: float = 0.2
    discount_growth: float = 1.1
    # A reading of chunks keeps this many bytes of doubtful rows: all, or at most this fraction.
    frontier_bytes: int = 2**26
    most_frontier: float = 0.25
    # The search ends with the reading that changes nothing, or with this many.
    codebook_readings: int = 30

    # Splitting rows among a mixture's components: scikit-learn's limits for k-means.
    split_steps: int = 300
    split_tol: float = 1e-4

    # A mixture's search for a start

    # It may cost as many passes over all the rows as this, plus some tens of milliseconds' worth of
    # multiply-adds. It stops sooner if nothing looks promising.
    search_passes: float = 100
    free_work: float = 6e9
    # A covariance needs more rows than a centre does.
    search_rows_per_component: int = 256
    # Moves need tables with a cell for each row and component. The sample is cut to this many, if
    # that leaves enough. With over four times as many, there are no moves.
    move_cells: int = 2**18
    # k-means is tried a second time in whitened features. A user's family also gets random labels.
    whitened_split: bool = True
    random_splits: int = 4
    # Two cells are the same if they share this fraction of their rows.
    same_cell: float = 0.8
    # A trial takes at most this many steps. A gain under `trial_tol` nats a row ends it, and is no
    # reason to prefer it.
    trial_steps: int = 40
    trial_tol: float = 1e-4
    # If the budget would not pay for two trials of this many steps, there is no search.
    least_trial_steps: int = 15
    # A gain of this many nats for each row of an average component needs no second opinion.
    # A smaller one may not spoil a clustering: a mixture whose components all have `least_cluster`
    # of an equal weight, and are peaks from which every way up first dips by `least_dip` nats.
    clear_gain: float = 0.5
    least_cluster: float = 0.25
    least_dip: float = 0.1
    # A trial that trails by under this many times a component's gain from noise is a close contest.
    noise_margin: float = 2
    # The search ends when this many rounds in a row have failed, each with this many moves.
    move_rounds: int = 4
    moves_each_round: int = 5
    # A move is not tried if its split seems to gain under this fraction of what its removal costs.
    least_promise: float = 0.1
    # Where built components are rough, any split may gain up to this much for each of its rows.
    hidden_gain: float = 0.025
    # Halves get this many steps to show what they gain.
    halving_steps: int = 4
    # This fraction of splits part an outlying row, and all that are this far along the way to it.
    outlying_splits: float = 0.5
    outlying_cut: float = 0.4

    # If some rows' labels are known, starts are compared on this many rows for each component.
    known_rows_per_component: int = 2048

    # A start beside a background

    # A row's crowding is told by this many times D + 1 neighbours, up to a most.
    neighbours_per_dimension: int = 2
    most_neighbours: int = 20
    # A row is a stray if its neighbours are this many times further from it than theirs are.
    stray_ratio: float = 2
    # The start is tried without the strays, and without each of these fractions of loneliest rows.
    trimmed_fractions: tuple[float, ...] = (0, 0.15, 0.4, 0.7)
    # The background starts with at least this weight. From next to none it would grow slowly.
    least_background: float = 0.05

    # Switching off variational components

    # It ends once this many of the least needed have been tried in vain.
    pruning_tries: int = 2
    # A trial is given up if it would not lead after this many steps like its last.
    pruning_hope: float = 30
    # A component is not tried if its rows would each lose this many nats, beyond what it saves.
    doubtful_cost: float = 1.5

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
    # A size is also started from the one before, with halves this many deviations either way.
    growing_step: float = 0.5
    # On a large table, starts are compared on a sample with this many rows for each parameter.
    ranking_rows_per_parameter: int = 12
    # At each size the best family gets a search. So do others, up to a most, if they would be the
    # best model so far with a gain of this many nats a row, and this many for each feature.
    most_searched_families: int = 4
    search_reach: float = 0.02
    search_reach_per_feature: float = 2
    # Every family also starts from the best one's clusters, and those from this many families'.
    most_giving_families: int = 6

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

    # k-means works on float16 and bytes in float32, if there are this many numbers to repay it.
    least_narrowed_cells: int = 2**18

    # Fits that are compiled whole

    # Their passes have one thread. Beyond this many multiply-adds, more threads repay the Python.
    small_pass_work: float = 1e7
    # Ctrl-C waits for such a run, so it may take a second or two at the very most.
    small_run_work: float = 5e10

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

    # Shortlists

    # With fewer components, a strip's list would hold most of them.
    least_shortlisted_components: int = 64
    # A responsibility under this lists no component. That loses about 2e-5 nats a row.
    least_listed: float = 1e-4
    # Lists are renewed after this many steps, and then after twice as many each time, up to a most.
    first_listed_steps: int = 4
    most_listed_steps: int = 64
    # Their steps keep at most this much of the last one, and add this much to EM's own.
    most_momentum: float = 0.95
    overshoot: float = 0.3
    # What remains is taken to be the gain of this many, each of which is worth tens of plain ones.
    # Few components may all be on a plateau at once, so they get the next over their number.
    least_window: int = 8
    window_components: int = 4096

    # Stepwise EM

    # The start is made again as distinct rows come, until it has this many for each component.
    opening_rows: int = 4
    # It is also made again if a batch varies this many times more than all rows before it did.
    idle_ratio: float = 100
    # A batch needs this many rows to show that, or a single far row could pass for a change.
    least_waking_rows: int = 5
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
