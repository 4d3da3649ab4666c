"""For each algorithm, behaviour that ERM under another name would not have."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import first_batch, prepared, trained, validation, weights, write_table

from domainbed_fair import algorithms, datasets, hparams_registry, losses
from domainbed_fair.data.batches import Unlabeled
from domainbed_fair.generators import reference
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers import synthetic

QUICK = {"pretrain_steps": 100}
ADAPTING = {"task": "domain_adaptation"}


@pytest.fixture(scope="module")
def erm(table):
    return trained(table, "ERM", 400)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """Enough rows to measure a gap, and the ERM that has one."""
    path = write_table(synthetic.biased_frame(30_000), tmp_path_factory.mktemp("biased"))
    return path, trained(path, "ERM", 1000, flags={"checkpoint_freq": 100})


def all_rows(training):
    return training.train.take(torch.arange(len(training.train)))


def domain_features(training):
    rows = all_rows(training)
    features = training.algorithm.featurizer(rows.x).detach()
    return [features[rows.domain == domain][:300] for domain in range(3)]


def spy_on_inputs(algorithm):
    seen = []
    algorithm.featurizer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    return seen


@pytest.mark.parametrize(
    ("name", "metric", "hparams"),
    [
        ("FEDORA", "dp_diff", QUICK),
        ("FEDORA", "dp_diff", QUICK | {"fair_gap": "pooled"}),
        ("FEDORA_NoEa", "dp_diff", QUICK),
        ("FEDORA_NoT", "dp_diff", {}),
        ("FEDORA_NoT", "eopp_diff", {"fair_notion": "equal_opportunity"}),
        ("FEDORA_NoT", "eo_diff", {"fair_notion": "equalized_odds"}),
        ("MBDG_FC", "dp_diff", QUICK),
        ("DDG_FC", "dp_diff", QUICK),
        ("FTCS", "dp_diff", {}),
        ("FTCS", "eo_diff", {"fair_notion": "equalized_odds"}),
        ("FATDM", "eo_diff", QUICK),
        *(
            (name, "eo_diff", {})
            for name in algorithms.BUILT_IN
            if name.startswith(("LAFTR", "CFair", "FCR"))
        ),
    ],
)
def test_a_planted_gap_shrinks(biased, name, metric, hparams):
    path, erm = biased
    training = trained(path, name, 1000, flags={"checkpoint_freq": 100}, **hparams)
    assert validation(training, metric, last=5) < 0.75 * validation(erm, metric, last=5)
    assert validation(training, "acc", last=5) > 0.7
    assert training.records[-1]["fairness"] == metric.replace("dp_diff", "dp")


def test_fedora_with_more_groups_and_classes(tmp_path):
    frame = synthetic.biased_frame(3000)
    frame["label"] += frame["x0"] > 1
    frame["group"] += np.where(frame["x3"] > 0, "a", "b")
    path = write_table(frame, tmp_path)
    plain, fair = trained(path, "ERM"), trained(path, "FEDORA", **QUICK)
    assert fair.data.cell_counts.shape == (3, 3, 4)
    assert validation(fair, "dp_diff") < 0.7 * validation(plain, "dp_diff")
    with pytest.raises(UserError, match="FTCS needs two classes and two groups"):
        prepared(path, "FTCS")


def test_fedora_records_both_constraints_and_can_hold_lambda_fixed(table):
    record = trained(table, "FEDORA", 30, fair_lambda=0.05, fair_dual_lr=0, **QUICK).records[-1]
    assert (
        record["fair_lambda"] == pytest.approx(0.05) and record["inv_lambda"] != 1 and record["hard_gap"] > 0
    )
    for name in "fair", "inv":
        assert record[f"{name}_slack"] == pytest.approx(0.025 - record[f"{name}_loss"], abs=1e-6)


def test_the_two_forms_of_fedoras_gap(table):
    batch = first_batch(prepared(table, "ERM"))
    logits = 20 * (F.one_hot(batch.z).float() - 0.5)
    for form, expected in ("separate", 2), ("pooled", 0):  # real and synthetic gaps of 1, with opposite signs
        algorithm = prepared(table, "FEDORA", fair_gap=form).algorithm
        assert algorithm.both_batches(batch, logits, -logits, batch.z)["fair_loss"] == pytest.approx(
            expected, abs=1e-4
        )


@pytest.mark.parametrize("name", ["FEDORA_NoFair", "MBDG"])
def test_predictions_become_invariant_under_a_frozen_generator(table, erm, name):
    training = prepared(table, name, **QUICK)
    training.algorithm.prepare(training.train)
    before = weights(training.algorithm.generator)
    list(training.run())
    rows, generator = all_rows(training), training.algorithm.generator
    moved = [generator(rows.x) if name == "MBDG" else generator(rows.x, rows.z)[0] for _ in range(2)]
    own, plain = (
        losses.prediction_divergence(t.algorithm.predict(rows.x), t.algorithm.predict(moved[0]))
        for t in (training, erm)
    )
    assert own < plain / 2 and not torch.equal(*moved) and torch.equal(before, weights(generator))
    assert "fair_loss" not in training.records[-1]


def test_mbdg_with_an_identity_translator_is_erm(table):
    training = prepared(table, "MBDG", 30, pretrain_steps=1)
    training.algorithm.generator.forward = lambda x: x
    list(training.run())
    assert torch.allclose(
        weights(training.algorithm.network), weights(trained(table, "ERM", 30).algorithm), atol=1e-4
    )


@pytest.mark.parametrize("parent", ["MBDG", "DDG"])
def test_the_fc_variants_without_a_multiplier_are_their_parents(table, parent):
    constrained = trained(table, f"{parent}_FC", 20, fair_lambda=0, fair_dual_lr=0, **QUICK).algorithm
    assert torch.allclose(
        weights(constrained.network),
        weights(trained(table, parent, 20, **QUICK).algorithm.network),
        atol=1e-6,
    )


def test_color_jitter(image_table):
    plain = weights(trained(image_table, "ERM", 5).algorithm)
    assert torch.equal(weights(trained(image_table, "ColorJitter", 5, jitter=0).algorithm), plain)
    training = prepared(image_table, "ColorJitter")
    seen, batch = spy_on_inputs(training.algorithm), first_batch(training)
    training.algorithm.update(batch)
    training.algorithm.predict(batch.x)
    assert (seen[0] - batch.x).abs().mean() > 0.02 and torch.equal(seen[1], batch.x)


def test_irm_raises_its_weight_and_restarts_adam(table):
    training = prepared(table, "IRM", irm_penalty_anneal_iters=2, irm_lambda=50)
    terms = [training.algorithm.update(first_batch(training)) for _ in range(3)]
    assert [((t["loss"] - t["nll"]) / t["penalty"]).item() for t in terms] == pytest.approx(
        [1, 1, 50], rel=0.05
    )
    assert {int(state["step"]) for state in training.algorithm.optimizer.state.values()} == {1}


def test_group_dro_weighs_the_noisy_domain_most(tmp_path):
    frame = synthetic.biased_frame(2000)
    frame.loc[frame["site"] == "s2", "label"] = np.random.default_rng(0).integers(2, size=500)
    assert trained(write_table(frame, tmp_path), "GroupDRO").algorithm.q[1] > 0.38


def test_mixup_blends_rows_of_two_domains(table):
    training = prepared(table, "Mixup", mixup_alpha=5)
    seen, batch = spy_on_inputs(training.algorithm), first_batch(training)
    marked = batch.x.clone()
    marked[:, :3] = F.one_hot(batch.domain)
    training.algorithm.update(batch.with_x(marked))
    shares = seen[0][:, :3]
    assert ((shares > 0).sum(1) == 2).all() and torch.allclose(shares.sum(1), torch.tensor(1.0))


def test_mldg_learns_with_two_sources_and_follows_beta(table):
    first, second = (
        trained(table, "MLDG", flags={"test_envs": [0, 1]}, mldg_beta=beta) for beta in (0.1, 10)
    )
    assert min(validation(first, "acc"), validation(second, "acc")) > 0.72
    assert not torch.allclose(weights(first.algorithm), weights(second.algorithm), atol=1e-2)


def test_mldg_takes_the_gradient_after_a_real_adam_step(table):
    training = prepared(table, "MLDG", flags={"test_envs": [0, 1]}, mldg_beta=3, lr=0.05, weight_decay=0)
    pair, clone = first_batch(training)[0], copy.deepcopy(training.algorithm.network)
    optimizer, gradients = torch.optim.Adam(clone.parameters(), lr=0.05), []
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(clone(pair[0]), pair[1]).backward()
        gradients.append(clone[1].weight.grad.clone())
        optimizer.step()
    training.algorithm.update([pair, pair])
    assert torch.allclose(
        training.algorithm.classifier.weight.grad, (gradients[0] + 3 * gradients[1]) / 2, atol=1e-4
    )


@pytest.mark.parametrize("name", ["CORAL", "MMD"])
def test_feature_distances_shrink(table, erm, name):
    training = trained(table, name, 400, mmd_gamma=10)
    assert (
        training.algorithm.distance(torch.stack(domain_features(training)))
        < training.algorithm.distance(torch.stack(domain_features(erm))) / 2
    )


@pytest.mark.parametrize("name", ["DANN", "CDANN"])
def test_domain_adversaries(table, name):
    unopposed, opposed = (trained(table, name, 300, **{"lambda": weight}) for weight in (0, 1))
    assert opposed.records[-1]["disc_loss"] > unopposed.records[-1]["disc_loss"] + 0.02
    algorithm, batch = opposed.algorithm, first_batch(opposed)
    network, discriminator = weights(algorithm.network), weights(algorithm.discriminator)
    algorithm.objective(batch)  # takes the discriminator's steps only
    assert torch.equal(network, weights(algorithm.network)) and not torch.equal(
        discriminator, weights(algorithm.discriminator)
    )
    by_label = [
        algorithm.discriminator(algorithm.featurizer(batch.x), y, batch.domain)
        for y in (batch.y, 1 - batch.y)
    ]
    assert torch.equal(*by_label) == (name == "DANN")


@pytest.mark.parametrize(("margin", "start", "reaches"), [(0, 0.5, True), (100, 0.5, False), (0, 0, False)])
def test_ddgs_reconstruction_reaches_the_featurizer_only_when_violated(table, margin, start, reaches):
    gradients = []
    for initial in start, 0:
        training = prepared(table, "DDG", margin=margin, recon_xp_w=initial, eta=0, **QUICK)
        training.algorithm.prepare(training.train)
        training.algorithm.update(first_batch(training))
        gradients.append(next(training.algorithm.featurizer.parameters()).grad)
    assert torch.equal(*gradients) != reaches


def test_ddgs_first_stage_partners_and_multiplier(table):
    training = prepared(table, "DDG", margin=0.01, eta=0.5, **QUICK)
    algorithm, batch = training.algorithm, first_batch(training)
    featurizer, painter = weights(algorithm.generator.featurizer), weights(algorithm.generator.painter)
    algorithm.generator.start(training.train)
    algorithm.generator.update(training.train, 50)
    assert torch.equal(featurizer, weights(algorithm.generator.featurizer))
    assert not torch.equal(painter, weights(algorithm.generator.painter))
    algorithm.prepare(training.train)
    rows = all_rows(training)
    partners = (algorithm.partners(batch)[:, None] == rows.x).all(2).float().argmax(1)
    assert torch.equal(rows.y[partners], batch.y) and (rows.domain[partners] != batch.domain).all()
    terms = algorithm.update(batch)
    assert terms["recon_lambda"] == pytest.approx(0.5 + 0.5 * (terms["recon_loss"].item() - 0.01))


def test_eiils_split_is_what_gradient_ascent_finds(table):
    training = trained(table, "EIIL", 5)
    rows, algorithm = all_rows(training), training.algorithm
    logits = algorithm.reference(rows.x)
    gradients, u = losses.scale_gradients(logits, rows.y), torch.randn(len(rows.y), requires_grad=True)
    optimizer = torch.optim.Adam([u], lr=0.1, eps=1e-20, maximize=True)
    for _ in range(300):
        optimizer.zero_grad()
        ((u.sigmoid() * gradients).mean() ** 2 + ((-u).sigmoid() * gradients).mean() ** 2).backward()
        optimizer.step()
    assert abs(((u > 0) == algorithm.environment).float().mean() - 0.5) > 0.49
    assert torch.equal(algorithm.environment.bool(), logits.argmax(1) != rows.y)
    assert algorithm.environment[first_batch(training).index].float().mean() == 0.5


def test_eiil_reads_no_group(table):
    training = prepared(table, "EIIL", 20)
    training.train.z = training.train.z.flip(0)
    list(training.run())
    assert torch.equal(weights(training.algorithm), weights(trained(table, "EIIL", 20).algorithm))


def test_eiil_says_when_it_falls_back_to_erm(table, monkeypatch):
    training, warnings = prepared(table, "EIIL", 5), []
    monkeypatch.setattr(training.train, "map", lambda _: F.one_hot(training.train.y).float())
    monkeypatch.setattr(algorithms.log, "warning", warnings.append)
    assert list(training.run())[-1]["penalty"] == 0 and "falls back to ERM" in warnings[0]


def test_farconvae_separates_its_codes(table):
    distances = []
    for alpha in 0, 1:
        training = trained(table, "FarconVAE", 100, farcon_alpha=alpha, pretrain_steps=400)
        rows, autoencoder = all_rows(training), training.algorithm.featurizer
        (u, v), (other_u, other_v) = (
            autoencoder.encode(autoencoder.vectors(rows.x), z, rows.y) for z in (rows.z, 1 - rows.z)
        )
        distances.append(losses.gaussian_divergence(u, other_u))
    assert distances[1] < distances[0] / 2 and validation(training, "acc") > 0.72
    decoded = [autoencoder.decoder(torch.cat([u[0], code[0]], 1))[:, -2:].argmax(1) for code in (v, other_v)]
    assert (decoded[0] == rows.z).float().mean() > 0.95 and (decoded[1] != rows.z).float().mean() > 0.95
    assert isinstance(autoencoder.auxiliary, reference.Auxiliary)


def test_ftcs_batches_follow_the_shares(table):
    training = prepared(table, "FTCS", batch_size=2000)
    training.algorithm.prepare(training.train)
    training.algorithm.group_shares = torch.tensor([0.9, 0.2])
    batch = first_batch(training)
    assert losses.group_means(batch.z.float(), batch.y).tolist() == pytest.approx([0.9, 0.2], abs=0.03)


@pytest.mark.parametrize("translator", ["stargan", "cyclegan"])
def test_fatdm(table, translator):
    options = {"fatdm_translator": translator, "pretrain_steps": 400}
    free, tied = (trained(table, "FATDM", fatdm_alpha=alpha, **options) for alpha in (0, 10))
    translators, rows = tied.algorithm.generator, all_rows(tied)
    assert tied.records[-1]["inv_loss"] < free.records[-1]["inv_loss"] / 2
    assert torch.equal(weights(translators), weights(free.algorithm.generator))

    # x2 alone tells the sites apart, so it must move from the first's values towards the last's.
    column, x = tied.data.encoding.names.index("x2"), rows.x[rows.domain == 0]
    ends = (torch.full((len(x),), domain) for domain in (0, 2)) if translator == "stargan" else (0, 2)
    moved = translators.within_label.translate(x, *ends)[:, column].mean()
    assert moved > x[:, column].mean() + 0.1 * (rows.x[rows.domain == 2, column].mean() - x[:, column].mean())

    translators.start(tied.train)
    batches = [translators.pure_batch(tied.train, translators.samplers[1]) for _ in range(40)]
    strata = [(2 * batch.y + batch.z).unique().tolist() for batch in batches]
    assert {len(stratum) for stratum in strata} == {1} and len({stratum[0] for stratum in strata}) == 4


def test_laftrs_loss_is_the_papers(table):
    training = prepared(table, "LAFTR")
    algorithm, batch = training.algorithm, first_batch(training)
    features = algorithm.featurizer(batch.x).detach()
    misses = (algorithm.adversaries[0](features).softmax(1)[:, 1] - batch.z).abs().detach()
    expected = np.mean([misses[(batch.y == y) & (batch.z == z)].mean() for y in (0, 1) for z in (0, 1)])
    assert algorithm.adversary_loss(features, batch).item() == pytest.approx(expected, rel=1e-5)


def test_each_cfair_adversary_sees_one_label(table):
    training = prepared(table, "CFair")
    algorithm, batch = training.algorithm, first_batch(training)
    features, expected = algorithm.featurizer(batch.x).detach(), 0
    for y, counts in enumerate(torch.tensor(training.data.cell_counts.sum(0)).float()):
        own = batch.y == y
        expected += (
            F.cross_entropy(algorithm.adversaries[y](features[own]), batch.z[own], counts.sum() / counts) / 2
        )
    assert algorithm.adversary_loss(features, batch).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    "name", ["LAFTR_DANN", "CFair_DANN", "LAFTR_FixMatch", "CFair_FixMatch", "FCR", "FCR_CFair"]
)
def test_transfer_terms_use_the_target_rows(table, name):
    training = trained(table, name, 50, flags=ADAPTING, **({} if "DANN" in name else {"confidence": 0.6}))
    batch, found = first_batch(training), []
    for x in batch.x, batch.x.flip(1):
        torch.manual_seed(0)
        batch.unlabeled = Unlabeled(x, batch.z)
        found.append(training.algorithm.objective(batch)["transfer_loss"])
    assert found[0] > 0 and found[0] != found[1]


def test_fcr_weighs_differently_from_fixmatch(table):
    fcr, fixmatch = (
        trained(table, name, 200, confidence=0.55).algorithm for name in ("FCR", "LAFTR_FixMatch")
    )
    assert not torch.equal(weights(fcr), weights(fixmatch))


def test_adaptation_rows_are_never_tested_on_and_carry_no_label(table):
    adapting, generalizing = prepared(table, "FCR", flags=ADAPTING), prepared(table, "FCR")
    target = adapting.rows.splits[0]
    assert len(target.unlabeled) == 400 and not set(target.unlabeled) & {*target.inside, *target.outside}
    assert not adapting.rows.unlabeled.y.any() and not hasattr(next(adapting._batches())[1], "y")
    assert next(generalizing._batches())[1] is None


@pytest.mark.parametrize(
    ("spelling", "name"), [("MBDG-FC", "MBDG_FC"), ("gdro", "GroupDRO"), ("fedora", "FEDORA")]
)
def test_the_papers_spellings(spelling, name):
    assert algorithms.get_algorithm_class(spelling).__name__ == name


@pytest.mark.parametrize("dataset", datasets.DATASETS)
def test_draws_are_seeded_by_name(dataset):
    erm, irm = (hparams_registry.random_hparams(name, dataset, 3) for name in ("ERM", "IRM"))
    assert (
        erm.items() <= irm.items() and erm["lr"] != hparams_registry.random_hparams("ERM", dataset, 4)["lr"]
    )
    assert irm.keys() == hparams_registry.default_hparams("IRM", dataset).keys()


def test_domainbeds_calls_work_with_a_plain_dict():
    hparams = hparams_registry.default_hparams("ERM", "Adult")
    dataset = datasets.get_dataset_class("Adult")(None, [0], hparams)
    algorithm = algorithms.ERM(dataset.input_shape, dataset.num_classes, len(dataset) - 1, hparams)
    minibatches = [next(iter(torch.utils.data.DataLoader(dataset[env], 32))) for env in (1, 2, 3)]
    first = algorithm.update(minibatches)["loss"]
    assert min(algorithm.update(minibatches)["loss"] for _ in range(10)) < first
