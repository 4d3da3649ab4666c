"""The correction on made-up scores, where the right answer is known."""

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

from domainbed_fair.correction import exact, fitting, forecasting, judging
from domainbed_fair.correction.calibration import Calibration
from domainbed_fair.correction.chances import Chances
from domainbed_fair.correction.notions import PARITY, RATIOS, People, Rates
from domainbed_fair.correction.pricing import Pricing
from domainbed_fair.decisions import Rule


def world(rng, domains, rows, gap=0.6, spread=0.0, base=-0.3):
    """The scorer is exact. Each domain has its own gap between the groups' merits."""
    domain, z = np.arange(domains).repeat(rows), rng.permutation(np.arange(domains * rows) % 2)
    merit = 2 * rng.normal(size=len(z)) + base + (2 * z - 1) * rng.normal(gap, spread, domains)[domain]
    y = (merit + rng.logistic(size=len(z)) > 0).astype(int)
    outputs = np.c_[0 * z, merit, 0 * z, 2 * (2 * z - 1 + rng.normal(size=len(z))), 0 * z]
    return Chances.of(outputs, 2, 2), People(y, z, domain, 2, 2, np.ones(len(z)))


def figures(prices, chances, people):
    found = judging.figures_of(judging.totals_of([prices], chances, people, Rule()), people)
    return found["acc"][0], found["dp"][0]


@pytest.mark.parametrize("classes", [2, 5])
def test_with_no_prices_the_probabilities_are_the_scorers(classes):
    logits = np.random.default_rng(0).normal(size=(500, classes)) * np.geomspace(0.1, 30, 500)[:, None]
    chances = Chances.of(np.c_[logits, np.zeros((500, 3))], classes, 2)
    assert chances.logits(np.zeros((classes, 2))) == pytest.approx(chances.log_classes.T, abs=1e-6)
    prices = np.random.default_rng(1).normal(size=(classes, 2))
    assert np.array_equal(chances.probabilities(prices).argmax(1), chances.decisions(prices, Rule()))


@pytest.mark.parametrize("notion", RATIOS)
@pytest.mark.parametrize(("classes", "rule"), [(2, Rule()), (2, Rule(top=0.2)), (3, Rule())])
def test_the_gradient_is_right(notion, classes, rule):
    rng, conditions = np.random.default_rng(0), 1 if notion == PARITY else classes
    chances = Chances.of(rng.normal(size=(2000, classes + 3 * conditions + 1)), classes, 3)
    y, z, domain = (rng.integers(size, size=2000) for size in (classes, 3, 2))
    pricing = Pricing(chances, People(y, z, domain, classes, 3, rng.uniform(1, 3, 2000)), notion, rule)
    arguments = fitting._spread_penalty(pricing, 1.0), 0.1, np.zeros(2000)
    point = rng.normal(size=(classes - 1) * 3 * conditions)
    slopes = scipy.optimize.approx_fprime(point, lambda at: pricing._objective(at, *arguments)[0], 1e-6)
    assert pricing._objective(point, *arguments)[1] == pytest.approx(slopes, abs=1e-4)


def test_the_frontier_is_as_accurate_as_any_rule_at_its_ratio():
    chances, people = world(np.random.default_rng(0), 1, 40_000)
    correction = fitting.fit_frontier(chances, people, PARITY, Rule()).at(0.85)
    (accuracy,), (ratio,) = figures(correction.prices, chances, people)
    grid = [[[0, 0], [up, -down]] for up in np.linspace(0, 0.8, 21) for down in np.linspace(0, 0.8, 21)]
    found = judging.figures_of(judging.totals_of(grid, chances, people, Rule()), people)
    assert 0.85 <= ratio < 0.88 and accuracy > found["acc"][found["dp"] >= ratio].max() - 0.002


def test_the_level_is_reached_where_positives_are_rare():
    chances, people = world(np.random.default_rng(0), 1, 40_000, base=-4.5)
    assert people.y.mean() < 0.06
    (_,), (plain,) = figures(np.zeros((2, 2)), chances, people)
    (_,), (ratio,) = figures(
        fitting.fit_frontier(chances, people, PARITY, Rule()).at(0.8).prices, chances, people
    )
    assert plain < 0.3 and 0.8 <= ratio < 0.9


def test_the_level_and_the_forecast_hold_on_new_domains():
    rng, held, covered = np.random.default_rng(0), [], []
    for _ in range(6):
        frontier = fitting.fit_frontier(*world(rng, 20, 1500, spread=0.12), PARITY, Rule())
        assert frontier.outlook(0.75)["within_reach"]
        correction = frontier.at(0.75)
        held.extend(figures(correction.prices, *world(rng, 30, 5000, spread=0.12))[1] >= 0.75)
        for values, (low, _, high) in zip(
            figures(correction.prices, *world(rng, 30, 1500, spread=0.12)),
            [correction.accuracy, correction.ratio],
            strict=True,
        ):
            covered += [*(low <= values) & (values <= high)]
    assert 0.83 < np.mean(held) < 0.98 and 0.72 < np.mean(covered) < 0.88


def test_a_forecast_needs_nine_domains():
    assert forecasting.forecast(np.arange(8.0)) == [0, 3.5, 7]
    assert forecasting.forecast(np.arange(19.0)) == pytest.approx([1, 9, 17])


@pytest.mark.parametrize(("rows", "other_rows", "level"), [(30, 30, 0.8), (25, 60, 0.9), (60, 15, 0.5)])
def test_the_exact_test_never_errs_more_than_it_says(rows, other_rows, level):
    counts = np.indices((rows + 1, other_rows + 1))
    passes = np.vectorize(lambda a, b: exact.p_value(a, rows, b, other_rows, level))(*counts) <= 0.05
    sizes = [
        (
            passes
            * scipy.stats.binom.pmf(counts[0], rows, level * rate)
            * scipy.stats.binom.pmf(counts[1], other_rows, rate)
        ).sum()
        for rate in np.linspace(0, 1, 101)
    ]
    assert 0.025 < max(sizes) <= 0.05


@pytest.mark.parametrize(("rows", "gap"), [(600, 0.6), (2000, -0.8), (2000, 0.0)])
def test_the_guarantee_fails_no_more_often_than_allowed(rows, gap):
    rng, ratios = np.random.default_rng(0), []
    everyone = world(rng, 1, 200_000, gap)
    for _ in range(40):
        if correction := Calibration(*world(rng, 1, rows, gap), PARITY, Rule(), 0.8).guaranteed(0.9):
            ratios.append(figures(correction.prices, *everyone)[1][0])
    assert (
        len(ratios) >= 38 and scipy.stats.binom.sf(np.sum(np.array(ratios) < 0.8) - 1, len(ratios), 0.1) > 0.2
    )


def test_too_few_rows_are_told_how_many_would_do():
    rng = np.random.default_rng(0)
    few = Calibration(*world(rng, 1, 400, base=-3), PARITY, Rule(), 0.8)
    assert few.guaranteed(0.9) is None and 400 < (needed := few.rows_needed(0.9)) < 20_000
    enough = world(rng, 1, 2 * needed, base=-3)
    assert Calibration(*enough, PARITY, Rule(), 0.8).guaranteed(0.9).held == 0.8


def test_without_a_guarantee_the_level_is_met_on_the_given_rows():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(10):
        chances, people = world(rng, 1, 1500, base=-2)
        prices = Calibration(chances, people, PARITY, Rule(), 0.8).unguaranteed().prices
        decisions = chances.decisions(np.array(prices), Rule())
        rates = [decisions[people.z == group].mean() for group in (0, 1)]
        ratios.append(min(rates) / max(rates))
    assert min(ratios) >= 0.8


def test_the_guarantee_is_of_the_weighted_rows_and_counts_units():
    rng = np.random.default_rng(0)

    def survey(rows):
        """Rows with a high score count three times in one group."""
        chances, people = world(rng, 1, rows)
        people.weight = np.where((chances.log_classes[1] > -0.5) & (people.z == 1), 3.0, 1.0)
        return chances, people

    correction = Calibration(*survey(10_000), PARITY, Rule(), 0.8).guaranteed(0.9)
    assert figures(correction.prices, *survey(100_000))[1] > 0.8
    chances, people = world(rng, 1, 60)
    people.unit, copies = np.arange(60), np.arange(60).repeat(100)
    assert Rates(PARITY, people[copies]).sizes.sum() == 60
    assert Calibration(chances[copies], people[copies], PARITY, Rule(), 0.8).guaranteed(0.9) is None


def test_a_quota_is_kept():
    rng, rule = np.random.default_rng(0), Rule(threshold=0.6, top=0.2)
    correction = Calibration(*world(rng, 1, 5000), PARITY, rule, 0.8).guaranteed(0.9)
    chances, people = world(rng, 1, 100_000)
    decisions = chances.decisions(np.array(correction.prices), Rule(0.6))
    rates = np.bincount(people.z, decisions) / np.bincount(people.z)
    assert decisions.mean() == pytest.approx(0.2, abs=0.02) and rates.min() / rates.max() > 0.8


@pytest.mark.parametrize("level", [0.4, 0.8])
def test_three_classes_are_all_guaranteed(level):
    def sample(rows):
        z = rng.integers(2, size=rows)
        merit = 2 * rng.normal(size=rows) + z - 0.5
        outputs = np.c_[-merit, 0.8 + 0 * z, merit, 0 * z, 2 * (2 * z - 1 + rng.normal(size=rows)), 0 * z]
        return Chances.of(outputs, 3, 2), People(0 * z, z, 0 * z, 3, 2, np.ones(rows))

    rng = np.random.default_rng(0)
    correction = Calibration(*sample(5000), PARITY, Rule(), level).guaranteed(0.9)
    assert figures(correction.prices, *sample(100_000))[1] > level
    assert np.any(correction.prices) == (level == 0.8)


def test_three_groups_are_all_guaranteed():
    def sample(rows):
        z = rng.integers(3, size=rows)
        merit = 2 * rng.normal(size=rows) + np.array([-1, 0.2, 0.9])[z]
        outputs = np.c_[0 * z, merit, 2 * (2 * np.eye(3)[z] + rng.normal(size=(rows, 3))), 0 * z]
        return Chances.of(outputs, 2, 3), People((merit > 0).astype(int), z, 0 * z, 2, 3, np.ones(rows))

    rng = np.random.default_rng(0)
    corrections = [Calibration(*sample(4500), PARITY, Rule(), 0.8).guaranteed(0.9) for _ in range(5)]
    assert all(0.79 < figures(correction.prices, *sample(100_000))[1] < 0.95 for correction in corrections)
