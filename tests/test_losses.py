"""Each penalty against a reference written another way."""

import itertools

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from sklearn.metrics.pairwise import rbf_kernel

from domainbed_fair import losses, metrics
from domainbed_fair.data.data_info import with_data
from domainbed_fair.lib.errors import UserError
from domainbed_fair.optim import correlation_shift
from domainbed_fair.optim.optimization import Multiplier, RunningGap


def close(value, **tolerance):
    return pytest.approx(float(value), **tolerance)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("notion", losses.NOTIONS)
@pytest.mark.parametrize(("classes", "groups"), [(2, 2), (3, 4)])
def test_the_gap_of_hard_decisions_is_the_metric(notion, classes, groups):
    y, z, decisions = (
        torch.randint(classes, (500,)),
        torch.randint(groups, (500,)),
        torch.randint(classes, (500,)),
    )
    probabilities = F.one_hot(decisions).float()
    expected = metrics.evaluate(y, probabilities, z)[losses.NOTIONS[notion].replace("dp", "dp_diff")]
    assert losses.fairness_gap(probabilities, y, z, groups, notion) == close(expected, abs=1e-6)


def test_the_gap_is_definition_1():
    scores, z = torch.rand(100), torch.randint(2, (100,))
    share = z.float().mean()
    expected = ((z - share) / (share * (1 - share)) * scores).mean().abs()
    assert losses.fairness_gap(torch.stack([1 - scores, scores], 1), z, z) == close(expected, abs=1e-6)


@pytest.mark.parametrize("notion", losses.NOTIONS)
def test_an_empty_group_is_skipped(notion):
    logits = torch.randn(8, 2, requires_grad=True)
    gap = losses.fairness_gap(
        logits.softmax(1), torch.zeros(8, dtype=int), torch.zeros(8, dtype=int), 2, notion
    )
    assert gap == 0 and torch.autograd.grad(gap, logits)[0].abs().max() == 0
    assert losses.group_means(torch.tensor([1.0, 3, 5]), torch.tensor([0, 0, 2])).tolist() == [2, 5]


def test_a_running_gap_forgives_the_noise_of_small_batches():
    def typical(rows, momentum=None):
        hparams = with_data(
            {"fair_notion": "demographic_parity", "fair_momentum": momentum}, (1,), num_groups=2
        )
        gap = RunningGap(hparams, rows)
        return np.mean([gap(3 * torch.randn(rows, 2), *torch.randint(2, (2, rows))) for _ in range(1000)])

    torch.manual_seed(0)
    assert typical(32, momentum=0) > 4 * typical(1000)
    assert typical(32) == close(typical(1000), rel=0.3)
    assert typical(128) == close(typical(1000), rel=0.3)


def test_multipliers_follow_the_recursion():
    multiplier, expected = Multiplier(1.0, margin=0.2, step=2.0, cap=3.0), 1.0
    for value in [0.9, 0.9, 0.9, 0, 0, 0, 0, 0, 0, 0, 0, 0.5]:
        terms = multiplier.constrain({"loss": torch.tensor(1.0)}, "c", torch.tensor(value))
        assert [terms[name] for name in ("loss", "c_lambda", "c_slack")] == pytest.approx(
            [1 + expected * value, expected, 0.2 - value], abs=1e-5
        )
        expected = min(max(expected + 2 * (value - 0.2), 0), 3)


def test_irm_penalty_matches_finite_differences():
    logits, y = torch.randn(20, 3).double(), torch.randint(3, (20,))
    slopes = [
        (
            F.cross_entropy(1.0001 * logits[half::2], y[half::2])
            - F.cross_entropy(0.9999 * logits[half::2], y[half::2])
        )
        / 2e-4
        for half in (0, 1)
    ]
    assert losses.irm_penalty(losses.scale_gradients(logits, y)) == close(slopes[0] * slopes[1], rel=1e-5)


def test_prediction_divergence_is_kl_and_never_underflows():
    a, b = torch.randn(2, 10, 3)
    assert losses.prediction_divergence(a, b) == close(
        scipy.special.rel_entr(a.softmax(1).numpy(), b.softmax(1).numpy()).sum(1).mean(), rel=1e-5
    )
    assert losses.prediction_divergence(1000 * a, 1000 * b).isfinite()


def test_coral_is_the_mean_over_all_pairs():
    parts = (torch.randn(5, 30, 4) * torch.arange(1, 6)[:, None, None]).double()
    expected = [
        (a.mean(0) - b.mean(0)).square().mean() + np.square(np.cov(a.T) - np.cov(b.T)).mean()
        for a, b in itertools.combinations(parts, 2)
    ]
    assert losses.coral_penalty(parts) == close(np.mean(expected), rel=1e-5)
    assert losses.coral_penalty(parts[[0, 0]]) == 0
    assert torch.autograd.gradcheck(losses.coral_penalty, parts[:3, :5].requires_grad_())


def test_sampled_mmd_is_unbiased():
    torch.manual_seed(0)
    parts = torch.randn(12, 6, 3) + torch.rand(12, 1, 1)
    exact = np.mean([losses.mmd_penalty(parts[list(pair)]) for pair in itertools.combinations(range(12), 2)])
    drawn = [losses.mmd_penalty(parts) for _ in range(1600)]
    assert np.mean(drawn) == close(exact, abs=3 * float(np.std(drawn)) / 40)


def test_mmd_and_its_gradient():
    parts = [(torch.randn(9, 3) + shift).double().requires_grad_() for shift in range(3)]

    def kernel(a, b):
        values = sum(rbf_kernel(a.detach(), b.detach(), gamma=10.0**power) for power in range(-3, 4))
        return values[~np.eye(9, dtype=bool)].mean() if a is b else values.mean()

    expected = np.mean(
        [kernel(a, a) + kernel(b, b) - 2 * kernel(a, b) for a, b in itertools.combinations(parts, 2)]
    )
    assert losses.mmd_penalty(torch.stack(parts)).item() == close(expected)
    assert torch.autograd.gradcheck(lambda *parts: losses.mmd_penalty(torch.stack(parts)), parts)


def test_gaussian_divergence():
    a, b = (tuple(torch.randn(2, 5, 3)) for _ in range(2))
    p, q = (torch.distributions.Normal(mean, (spread / 2).exp()) for mean, spread in (a, b))
    kl = torch.distributions.kl_divergence
    assert losses.gaussian_divergence(a, b) == close((kl(p, q) + kl(q, p)).mean() / 2, rel=1e-5)


def test_between_group_variance_is_total_less_within_less_chance():
    codes, groups = torch.randn(50, 3), torch.randint(2, (50,))
    within = sum((groups == g).float().mean() * codes[groups == g].var(0, correction=0) for g in (0, 1))
    expected = (codes.var(0, correction=0) * (1 - 1 / 49) - within).mean()
    assert losses.between_group_variance(codes, groups, 3) == close(expected, abs=1e-6)


def test_mmd_is_nothing_between_like_domains_however_spread_out():
    torch.manual_seed(0)
    assert np.mean([losses.mmd_penalty(5 * torch.randn(3, 21, 8)) for _ in range(200)]) == close(0, abs=0.005)


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("lead", [0.0, 2.0])
def test_log_odds_gap_on_small_batches_is_that_of_all_rows(groups, lead):
    torch.manual_seed(0)
    y, z = torch.randint(2, (300_000,)), torch.randint(groups, (300_000,))
    logits = torch.stack([0 * y, 3 * torch.randn(len(y)) + lead * (z == 0)], 1)
    scores = logits.log_softmax(1)[:, 1]
    gaps = [
        (scores[(y == k) & (z == a)].mean() - scores[(y == k) & (z == b)].mean()) ** 2
        for k in (0, 1)
        for a, b in itertools.combinations(range(groups), 2)
    ]
    batches = zip(*(values.split(20 * groups) for values in (logits, y, z)), strict=True)
    found = np.mean([losses.log_odds_gap(*batch, groups) for batch in batches])
    assert found == close(2 * np.mean(gaps), abs=0.08)


def test_fair_consistency_weighs_cells_by_their_confident_rows():
    cells = torch.tensor([0] + [1] * 2 + [2] * 4 + [3] * 4)
    weights = [
        losses.fair_consistency((cells == cell).float(), torch.ones(11), cells, 4) for cell in range(4)
    ]
    assert weights == pytest.approx([1 / 2, 1 / 4, 1 / 8, 1 / 8])
    unsure = (cells > 0).float()
    assert losses.fair_consistency(unsure, unsure, cells, 4) == unsure.mean()


def test_pseudo_labels():
    weak, strong = torch.tensor([[5.0, 0], [0, 1]]), torch.zeros(2, 2)
    row_losses, labels, _ = losses.pseudo_labels(weak, strong, 0.95)
    assert row_losses.tolist() == pytest.approx([np.log(2), 0]) and labels.tolist() == [0, 1]
    assert not losses.pseudo_labels(weak, strong, 1.01)[0].any()


def test_gradient_reversal():
    features = torch.randn(4, requires_grad=True)
    reversed_features = losses.reverse_gradient(features, 0.3)
    assert torch.equal(reversed_features, features)
    assert torch.autograd.grad(reversed_features.sum(), features)[0].tolist() == pytest.approx([-0.3] * 4)


def test_ftcs_finds_and_samples_the_wanted_proportions():
    proportions = np.array([[0.4, 0.1], [0.1, 0.4]])
    assert correlation_shift.shifted_proportions(proportions, 0.2, 0.05).ravel() == pytest.approx(
        [0.3, 0.2, 0.2, 0.3]
    )
    cells = torch.tensor([0, 1, 2, 3]).repeat_interleave(torch.tensor([4000, 1000, 1000, 4000]))
    kept = correlation_shift.subsample(cells, 1 / 3, 0.05)
    assert len(kept.unique()) == len(kept) and cells[kept].bincount().tolist() == [1500, 1000, 1000, 1500]
    with pytest.raises(UserError, match="cannot reach"):
        correlation_shift.shifted_proportions(np.array([[0.49, 0.49], [0.01, 0.01]]), 0.9, 0.01)


@pytest.mark.parametrize(
    ("notion", "scores", "expected"),
    [
        ("demographic_parity", [0.5, 0.5, 0.9, 0.5], [0, 1]),
        ("demographic_parity", [0.5, 0.1, 0.5, 0.5], [-1, 0]),
        ("equalized_odds", [0.5, 0.9, 0.5, 0.5], [1, 0]),
        ("equalized_odds", [0.5, 0.5, 0.5, 0.9], [0, -1]),
    ],
)
def test_fairbatch_moves_the_share_with_the_larger_gap(notion, scores, expected):
    logits = torch.tensor([[1 - score, score] for score in scores]).log()
    y, z = torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1])
    assert correlation_shift.fairbatch_direction(logits, y, z, notion).tolist() == expected
