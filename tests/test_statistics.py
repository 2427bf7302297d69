"""Intervals and tests against SciPy, and their coverage in simulation."""

import numpy as np
import pytest
from scipy import stats

from harness.analysis.statistics import (
    bootstrap,
    image_scores,
    mean_rates,
    over_seeds,
    paired_p_values,
    shared_ranks,
    wilson,
)


def simulate(generator, images, rows=1):
    """Three victims whose answers go together, since some images are fragile. Their mean flip rate is 0.4."""
    fragility = generator.beta(2, 2, (rows, 1, images))
    eligible = generator.random((rows, 3, images)) < np.array([0.95, 0.8, 0.7])[:, None]
    return eligible & (
        generator.random(eligible.shape) < fragility * np.array([1.0, 0.8, 0.6])[:, None]
    ), eligible


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (0, 20), (7, 20), (20, 20), (812, 1000)])
def test_wilson_agrees_with_scipy(successes, trials):
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson(successes, trials) == pytest.approx(expected)


def test_no_trials_give_no_interval():
    assert np.isnan(wilson(0, 0)).all()


def test_the_bootstrap_agrees_with_scipy():
    hits, eligible = simulate(np.random.default_rng(1), 200)

    def statistic(images):
        return (hits[0][:, images].sum(1) / eligible[0][:, images].sum(1)).mean()

    expected = stats.bootstrap([np.arange(200)], statistic, method="percentile", rng=0).confidence_interval
    assert np.ravel(bootstrap(hits, eligible)) == pytest.approx(expected, abs=0.005)
    assert image_scores(hits, eligible).sum() == pytest.approx(mean_rates(hits, eligible)[0])


def test_a_perfect_score_on_few_images_is_not_certain():
    everything = np.ones((1, 3, 20), bool)
    assert np.ravel(bootstrap(everything, everything)) == pytest.approx(np.ravel(wilson(20, 20)))


@pytest.mark.parametrize("images", [20, 100, 1000])
def test_intervals_cover_about_95_percent(images):
    hits, eligible = simulate(np.random.default_rng(images), images, rows=2000)
    for (low, high), truth in (
        (bootstrap(hits, eligible), 0.4),
        (wilson(hits[:, 0].sum(1), eligible[:, 0].sum(1)), 0.5),
    ):
        assert 0.935 <= ((low <= truth) & (truth <= high)).mean() <= 0.965


@pytest.mark.parametrize("seed_effect", [0, 0.1])
def test_an_interval_over_seeds_covers_about_95_percent(seed_effect):
    """Three seeds, each of which may help or harm every image at once. The true rate is 0.5."""
    generator, rows, images = np.random.default_rng(5), 1000, 200
    chances = generator.uniform(0.3, 0.7, (rows, 1, images)) + generator.normal(0, seed_effect, (rows, 3, 1))
    hits = generator.random(chances.shape) < chances
    over_images = bootstrap(hits, np.ones_like(hits))
    low, high = np.transpose(list(map(over_seeds, *over_images, hits / images)))
    assert 0.89 <= ((low <= 0.5) & (high >= 0.5)).mean() <= 0.98
    assert seed_effect == 0 or ((over_images[0] <= 0.5) & (over_images[1] >= 0.5)).mean() < 0.6


@pytest.mark.parametrize(("only_first", "only_second"), [(0, 0), (4, 0), (6, 0), (12, 5), (60, 40)])
def test_on_one_victim_the_paired_test_is_mcnemars(only_first, only_second):
    first = [1] * only_first + [0] * only_second + [1] * 30
    second = [0] * only_first + [1] * only_second + [1] * 30
    expected = stats.binomtest(only_first, only_first + only_second).pvalue if only_first else 1
    assert paired_p_values(np.array([first, second]) / len(first))[0, 1] == pytest.approx(expected, rel=0.2)


def test_the_paired_test_agrees_with_scipys_permutation_test():
    scores = image_scores(*simulate(np.random.default_rng(3), 80, rows=2))
    expected = stats.permutation_test(
        scores, lambda a, b, axis: (a - b).sum(axis), permutation_type="samples", rng=0
    )
    assert paired_p_values(scores)[0, 1] == pytest.approx(expected.pvalue, abs=0.03)


def test_equal_attacks_are_separated_about_one_time_in_twenty():
    scores = image_scores(*simulate(np.random.default_rng(4), 100, rows=300))
    assert 0.03 <= (paired_p_values(scores)[np.triu_indices(300, 1)] < 0.05).mean() <= 0.06


def test_only_a_significant_lead_costs_a_rank():
    scores = (np.arange(100) < np.array([[80], [78], [40], [39], [0]])).astype(float)
    assert shared_ranks(scores, paired_p_values(scores)).tolist() == [1, 1, 3, 3, 5]


def test_a_lower_score_never_has_the_better_rank():
    only_the_second_is_beaten = np.array([[1, 0.01, 0.2], [0.01, 1, 0.9], [0.2, 0.9, 1]])
    assert shared_ranks(np.array([[0.33], [0.15], [0.09]]), only_the_second_is_beaten).tolist() == [1, 2, 2]
