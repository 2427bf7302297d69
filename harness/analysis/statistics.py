"""Intervals and tests. The image is the unit of sampling, since its victims' answers go together."""

from functools import lru_cache
from math import sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]

ALPHA = 0.05
_RESAMPLES = 1000
_BLOCK = 125  # replicates at a time, to bound memory


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """NaN where the denominator is zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.true_divide(numerator, denominator))


def wilson(successes: ArrayLike, trials: ArrayLike) -> tuple[Floats, Floats]:
    """The 95% Wilson score interval. SciPy's is the same, but takes one count at a time."""
    z = NormalDist().inv_cdf(1 - ALPHA / 2)
    k, n = np.asarray(successes, float), np.asarray(trials, float)
    rate = ratio(k, n)
    centre = (k + z**2 / 2) / (n + z**2)
    half = z * np.sqrt(n * rate * (1 - rate) + z**2 / 4) / (n + z**2)
    return np.where(rate == 0, 0, centre - half), np.where(rate == 1, 1, centre + half)


def mean_defined(values: Floats, axis: int = -1) -> Floats:
    """The mean of the finite values, or NaN if there are none."""
    finite = np.isfinite(values)
    return ratio(np.where(finite, values, 0).sum(axis, dtype=float), finite.sum(axis))


def mean_rates(hits: Flags, eligible: Flags) -> Floats:
    """For arrays of rows × cells × images, each row's mean over its cells of hits / eligible."""
    return mean_defined(ratio(hits.sum(-1), eligible.sum(-1)))


def mixed(weights: Floats, values: Floats) -> Floats:
    """`weights @ values`, in which a NaN spoils only the rows that give it weight."""
    return np.where((weights > 0) @ np.isnan(values), np.nan, weights @ np.nan_to_num(values))


def bootstrap(hits: Flags, eligible: Flags, weights: Floats | None = None) -> tuple[Floats, Floats]:
    """The 95% expanded percentile interval of `mean_rates` or of mixtures of them, from resampling images."""
    rows, cells, images = hits.shape
    counts = np.stack([hits, eligible]).reshape(-1, images).T.astype(np.float32)
    replicates = []
    for block in np.split(_resamples(images), _RESAMPLES // _BLOCK):
        totals = (block.astype(np.float32) @ counts).reshape(_BLOCK, 2, rows, cells)
        replicates.append(mean_defined(ratio(totals[:, 0], totals[:, 1])))
    means = mean_rates(hits, eligible)
    drawn = np.concatenate(replicates)
    drawn, counted = np.where(np.isnan(drawn), means, drawn).T, eligible.any(1).sum(-1).astype(float)
    if weights is not None:
        drawn, means, counted = (mixed(weights, each) for each in (drawn, means, counted))
    tail = _expanded_tail(images)
    low, high = np.quantile(drawn, [tail, 1 - tail], axis=1)
    # If every image did the same, resampling shows no spread. Count each as one trial instead.
    flat_low, flat_high = wilson(means * counted, counted)
    is_flat = np.isclose(low, high)
    return np.where(is_flat, flat_low, low), np.where(is_flat, flat_high, high)


def over_seeds(low: float, high: float, scores: Floats) -> tuple[float, float]:
    """An interval over images, widened by what seeds add to all images at once. `scores` is seeds × images.

    What a seed does to single images is in the interval already. Degrees of freedom are Satterthwaite's.
    """
    from scipy.special import stdtrit

    seeds, images = scores.shape
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    between = scores.sum(1).var(ddof=1) / seeds
    added = between - (residuals**2).sum() * images / max(images - 1, 1) / (seeds - 1) / seeds
    if not added > 0:
        return low, high
    z, mean = NormalDist().inv_cdf(1 - ALPHA / 2), scores.sum(1).mean()
    freedom = (seeds - 1) * max((((high - low) / (2 * z)) ** 2 + added) / between, 1) ** 2
    t = float(stdtrit(freedom, 1 - ALPHA / 2))
    below, above = (t * sqrt((side / z) ** 2 + added) for side in (mean - low, high - mean))
    return max(mean - below, 0), min(mean + above, 1)


def _expanded_tail(images: int) -> float:
    """Plain percentiles are too narrow on few images. This widens them as Student's t would."""
    from scipy.special import stdtrit

    freedom = max(images - 1, 1)
    return NormalDist().cdf(sqrt(images / freedom) * float(stdtrit(freedom, ALPHA / 2)))


@lru_cache(maxsize=1)
def _resamples(images: int) -> NDArray[np.uint8]:
    """How often each resample holds each image."""
    generator = np.random.default_rng(0)
    draws = (generator.integers(images, size=images) for _ in range(_RESAMPLES))
    return np.stack([np.bincount(draw, minlength=images).astype(np.uint8) for draw in draws])


def image_scores(hits: Flags, eligible: Flags) -> Floats:
    """Each image's share of `mean_rates`, as rows × images."""
    sizes = eligible.sum(-1)
    weights = np.nan_to_num(ratio(1, sizes * (sizes > 0).sum(-1, keepdims=True)), posinf=0)
    scores: Floats = np.einsum("rci,rc->ri", hits, weights)
    return scores


def paired_p_values(scores: Floats) -> Floats:
    """For every two rows, the two-sided p-value of a paired permutation test on their images' scores.

    With one victim this is McNemar's exact test, up to the error of drawing permutations at random.
    """
    rows, images = scores.shape
    generator = np.random.default_rng(0)
    columns = scores.T.astype(np.float32)
    flips = 10_000 if images <= 200 else 2000  # on few images, p-values often fall near the threshold
    flipped = []
    for _ in range(flips // _BLOCK):
        bits = np.unpackbits(
            generator.integers(256, size=(_BLOCK, -(-images // 8)), dtype=np.uint8), 1, images
        )
        flipped.append(2 * (bits.astype(np.float32) @ columns) - columns.sum(0))
    totals, observed = np.concatenate(flipped).T.copy(), scores.sum(1)
    # Sums that are equal on paper must count as ties, whatever float32 made of them.
    slack = 1e-5 * max(np.abs(observed).max(), 1e-9)
    bars = np.abs(observed[:, None] - observed).astype(np.float32) - slack
    extreme = np.stack([(np.abs(totals - totals[row]) >= bars[row, :, None]).sum(1) for row in range(rows)])
    return ratio(extreme + 1, flips + 1)


def shared_ranks(scores: Floats, p_values: Floats) -> NDArray[np.int_]:
    """One more than the number of rows that are significantly higher."""
    totals = scores.sum(1)
    beaten_by = (p_values < ALPHA) & (totals > totals[:, None])
    # With few images a low score can escape a test that a higher one fails. It must not rank above that.
    ranks: NDArray[np.int_] = 1 + (beaten_by.sum(1) * (totals >= totals[:, None])).max(1, initial=0)
    return ranks
