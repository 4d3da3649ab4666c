import bz2
import gzip
import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import ROLES, first_batch, prepared, refusal, succeed, trained
from PIL import Image

import domainbed_fair
from domainbed_fair import datasets
from domainbed_fair.lib.errors import UserError
from domainbed_fair.readers import census, faces, nysf, synthetic, yfcc
from domainbed_fair.records.runs import read_records


def load(name, root, **hparams):
    return datasets.get_dataset_class(name)(root, [0], hparams).samples


def ratios(counts):
    rates = counts[:, 1] / counts.sum(1)
    return (rates.min(1) / rates.max(1)).round(2).tolist()


def jpeg(shade=0):
    file = io.BytesIO()
    Image.new("RGB", (20, 24), (shade, 0, 0)).save(file, "JPEG")
    return file.getvalue()


def test_adult_ships_with_the_package():
    counts = load("Adult", None).cell_counts()
    assert counts.sum((1, 2)).tolist() == [33906, 5557, 5117, 1432] and ratios(counts) == [
        0.33,
        0.58,
        0.44,
        0.38,
    ]


@pytest.mark.parametrize(
    ("name", "rows", "expected_ratios"),
    [
        ("NYSF2014", [6166, 12292, 6292, 12798, 4813], [0.98, 0.83, 0.99, 0.85, 0.81]),
        ("ACSExcerpts", [9318, 11456, 21291, 8439], None),
        ("ccMNIST", [23334, 23333, 23333], [0.11, 0.43, 0.87]),
    ],
)
def test_real_counts(data_dir, name, rows, expected_ratios):
    samples = load(name, data_dir)
    assert samples.cell_counts().sum((1, 2)).tolist() == rows
    assert list(samples.domains) == datasets.get_dataset_class(name).ENVIRONMENTS
    assert not expected_ratios or ratios(samples.cell_counts()) == pytest.approx(expected_ratios, abs=0.011)


def test_nysf_in_the_form_of_2016(data_dir):
    samples = nysf.read_nysf(data_dir / "NYSF", 2016, "NYSF")
    assert len(samples.y) > 11_000 and not np.isnan(samples.x).any()
    assert "race" not in [column.name for column in samples.columns]


def test_nysf_2011_in_upper_case_and_latin_1(tmp_path):
    fixed = dict.fromkeys(nysf.CODES, "A") | {
        "weight": 150,
        "timestop": "0130",
        "ht_feet": 5,
        "ht_inch": 9,
        "street": "é",
    }
    rows = [
        fixed | dict.fromkeys(nysf.FLAGS, flag) | {"pct": precinct, "race": race, "age": age}
        for precinct in (1, 40, 60, 100, 120)
        for flag, race, age in [
            ("1", "B", 30),
            (" ", "W", 40),
            ("Y", "U", 30),
            ("N", "W", "**"),
            ("N", "W", 999),
        ]
    ]
    (tmp_path / "NYSF").mkdir()
    with zipfile.ZipFile(tmp_path / "NYSF" / "sqf-2011-csv.zip", "w") as archive:
        lines = [",".join(rows[0]).upper(), *(",".join(map(str, row.values())) for row in rows)]
        archive.writestr("2011.csv", "\n".join(lines).encode("latin-1"))
    assert load("NYSF", tmp_path).cell_counts().tolist() == [[[1, 0], [0, 1]]] * 5


def test_ccmnist_colours(tmp_path):
    (tmp_path / "MNIST" / "raw").mkdir(parents=True)
    ink = np.zeros((60, 28, 28), np.uint8)
    ink[:, 14, 14] = 255
    for part in "train", "t10k":
        for name, array in ("images-idx3", ink), ("labels-idx1", np.arange(60, dtype=np.uint8) % 10):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            (tmp_path / "MNIST" / "raw" / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    samples = load("ccMNIST", tmp_path)
    assert np.array_equal(samples.x[:, 14, 14], 255 * np.eye(3)[samples.domain])
    assert np.array_equal(samples.x[:, 0, 0], 255 * np.repeat(samples.z[:, None], 3, 1))
    larger = load("ccMNIST", tmp_path, image_size=84)
    assert larger.x.shape[1:] == (84, 84, 3) and np.array_equal(larger.x[:, 43, 43], samples.x[:, 14, 14])


def test_fairface_labels_also_after_a_spreadsheet(data_dir, tmp_path):
    labels = faces.fairface_labels(data_dir / "FairFace")
    counts = (
        labels.assign(old=labels["age"] >= 50)
        .value_counts(["race", "old", "gender"])
        .sort_index()
        .to_numpy()
        .reshape(7, 2, 2)
    )
    assert counts.sum((1, 2)).tolist() == [13789, 13837, 13835, 14990, 10425, 12210, 18612]
    assert ratios(counts) == [0.91, 0.59, 0.87, 0.69, 0.49, 0.87, 0.49]
    for path, young in zip(sorted((data_dir / "FairFace").glob("*.csv")), ["9-Mar", "03-Sep"], strict=True):
        (tmp_path / path.name).write_text(
            path.read_text().replace(",3-9,", f",{young},").replace("10-19", "19-Oct")
        )
    assert faces.fairface_labels(tmp_path).equals(labels)


@pytest.fixture
def face_root(tmp_path):
    folder = tmp_path / "FairFace"
    folder.mkdir()
    races = ["Black", "East Asian", "Indian", "Latino_Hispanic", "Middle Eastern", "Southeast Asian", "White"]
    with zipfile.ZipFile(folder / "fairface-img-margin025-trainval.zip", "w") as archive:
        for part in "train", "val":
            lines = [
                f"{part}/{n}.jpg,{['3-9', '60-69'][n % 2]},{['Male', 'Female'][n % 3 > 0]},{races[n % 7]}"
                for n in range(21)
            ]
            (folder / f"fairface_label_{part}.csv").write_text("\n".join(["file,age,gender,race", *lines]))
            for n in range(14):
                archive.writestr(f"{part}/{n}.jpg", jpeg(n * 9)[: 200 if (part, n) == ("val", 3) else None])
    return tmp_path


def test_a_partial_image_set_with_a_corrupt_image(face_root, tmp_path_factory):
    samples = load("FairFace", face_root, image_size=16)
    assert samples.x.shape == (27, 16, 16, 3) and samples.caveats == ("27 of 42 rows had images; 1 corrupt",)
    assert samples.understood[0].endswith("val/3.jpg")
    unpacked = shutil.copytree(face_root / "FairFace", tmp_path_factory.mktemp("root") / "FairFace")
    shutil.unpack_archive(next(unpacked.glob("*.zip")), unpacked)
    next(unpacked.glob("*.zip")).unlink()
    assert load("FairFace", unpacked.parent, image_size=16).fingerprint == samples.fingerprint


def test_utk_to_fairface(face_root):
    (face_root / "UTKFace").mkdir()
    names = [
        "20_0_0_2017",
        "20_1_1_2017",
        "24_0_1_20170116220224657 ",
        "30_1_2_2017",
        "9_1_1_2017",
        "70_0_0_2017",
        "39_1_20170116174525125",
    ]
    with tarfile.open(face_root / "UTKFace" / "UTKFace.tar.gz", "w:gz") as archive:
        for name in names:
            member = tarfile.TarInfo(f"UTKFace/{name}.jpg.chip.jpg")
            member.size = len(jpeg())
            archive.addfile(member, io.BytesIO(jpeg()))
    samples = load("UTKFairFace", face_root)
    utk = [(samples.classes[y], samples.groups[z]) for y, z in zip(samples.y[:3], samples.z[:3], strict=True)]
    assert utk == [("Male", "White"), ("Female", "Black"), ("Male", "Black")]
    assert np.bincount(samples.domain).tolist() == [3, 4]


def write_yfcc(folder, count=300):
    folder.mkdir(parents=True)
    lines = {name: [] for name in yfcc.FILES}
    for n in range(count):
        fields = [""] * 25
        fields[1:3], fields[5], fields[24] = (
            [str(n), f"{n:06x}"],
            f"{[1995, 2005, 2012, 2037][n % 4]}-02-16 09:56:37.0",
            str(int(n % 11 == 0)),
        )
        lines["yfcc100m_dataset"].append("\t".join(fields))
        lines["yfcc100m_autotags"].append(
            f"{n}\t" + ["sky:0.7,outdoor:0.98,indoor:0.5", "indoor:0.8", ""][n % 3]
        )
        country = ["United+States", "Ireland", "Costa%20Rica", "Japan", ""][n % 5]
        lines["yfcc100m_places"].append(f"{n}\t" + f"1:A+town:Town,2:{country}:Country" * bool(country))
    for name, content in lines.items():
        (folder / f"{name}.bz2").write_bytes(bz2.compress("\n".join(content).encode()))


def test_yfcc_sample(tmp_path):
    write_yfcc(folder := tmp_path / "YFCC100M_FDG")
    photos = yfcc.sample_photos(folder, 10)
    assert [photo.period for photo in photos] == [0] * 10 + [1] * 10 + [2] * 10
    assert set(photos) < set(yfcc.sample_photos(folder, 20))
    for photo in photos:
        n = int(photo.hash, 16)
        assert n % 11 and n % 3 < 2 and n % 5 < 4 and photo[1:] == (n % 3 == 0, n % 5 in (0, 2), n % 4)
        (folder / f"{photo.hash}.jpg").write_bytes(jpeg())
    assert len(load("YFCC100M_FDG", tmp_path, image_size=16).y) == 30
    (folder / "yfcc100m_places.bz2").write_bytes(bz2.compress(b"7\t\n"))
    with pytest.raises(UserError, match="out of step"):
        yfcc.sample_photos(folder, 10)


def test_the_authors_folder_layout(tmp_path):
    groups, root = {}, tmp_path / "YFCC100M_FDG"
    for n in range(24):
        (root / f"d{n % 3}" / str(n % 2)).mkdir(parents=True, exist_ok=True)
        (root / f"d{n % 3}" / str(n % 2) / f"{n}.jpg").write_bytes(jpeg())
        groups[f"{n}.jpg"] = ["a", "b", n // 12]
    (root / "data.json").write_text(json.dumps(groups))
    assert load("YFCC100M_FDG", tmp_path, image_size=16).cell_counts().tolist() == [[[2, 2], [2, 2]]] * 3
    assert "d0 (8)" in succeed("describe", "--dataset", root, "--no_shifts", "--hparams", {"image_size": 16})


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """Hyperparameters for a ResNet-18 whose weights come from a file."""
    path = tmp_path_factory.mktemp("weights") / "resnet18.pth"
    torch.save(timm.create_model("resnet18").state_dict(), path)
    return {
        "backbone": "resnet50",
        "resnet18": True,
        "backbone_weights": str(path),
        "image_size": 32,
        "batch_size": 4,
    }


def test_a_backbone_from_a_file_keeps_its_statistics_and_is_evaluated_without_augmentation(
    image_table, resnet
):
    stored, training = torch.load(resnet["backbone_weights"]), prepared(image_table, "ERM", 2, **resnet)
    model = training.algorithm.featurizer.network.layers[0]
    assert (
        torch.equal(model.conv1.weight, stored["conv1.weight"]) and training.job.hparams["data_augmentation"]
    )
    list(training.run())
    assert not torch.equal(model.conv1.weight, stored["conv1.weight"])
    assert (
        torch.equal(model.bn1.running_mean, stored["bn1.running_mean"])
        and training.evaluate() == training.evaluate()
    )


def test_ddg_on_large_images(image_table, resnet):
    training = trained(image_table, "DDG", 1, pretrain_steps=2, generator_width=4, **resnet)
    assert training.algorithm.painter.spatial and training.records[-1]["recon_loss"] > 0


def test_a_frozen_backbone_makes_a_table(image_table, resnet, tmp_path):
    hparams = resnet | {"freeze_backbone": True}
    assert first_batch(prepared(image_table, "FEDORA", **hparams)).x.shape == (8, 512)
    flags = ["--dataset", image_table, *ROLES, "--image", "image", "--hparams", hparams, "--steps", 30]
    succeed("train", *flags, "--output_dir", tmp_path)
    assert "frozen resnet18 features" in succeed("collect_results", "--input_dir", tmp_path)
    assert "needs images" in refusal("train", *flags, "--algorithm", "ColorJitter")
    succeed(
        "predict",
        "--model",
        tmp_path / "model.safetensors",
        "--input",
        image_table,
        "--output",
        tmp_path / "out.csv",
    )
    record = read_records(tmp_path / "results.jsonl")[-1]
    positives = sum(
        np.array(counts)[..., 1].sum() for name, counts in record.items() if name.endswith("_counts")
    )
    assert sum(line.startswith("1,") for line in (tmp_path / "out.csv").read_text().splitlines()) == positives


def test_a_published_file_saved_another_way_gives_the_same_rows(data_dir, tmp_path):
    shutil.copytree(data_dir / "ACS", tmp_path / "ACS", copy_function=shutil.copyfile)
    (tmp_path / "ACS").chmod(0o755)
    people = pd.read_csv(data_dir / "ACS" / "tx2019.csv", na_values="N")
    people.to_csv(tmp_path / "ACS" / "tx2019.csv", sep=";", decimal=",", encoding="utf-16")
    assert load("ACSExcerpts", tmp_path).fingerprint == load("ACSExcerpts", data_dir).fingerprint
    people.assign(PUMA="Oct-25").to_csv(tmp_path / "ACS" / "tx2019.csv")
    with pytest.raises(UserError, match="'OCT-25'"):
        census.read_acs(tmp_path / "ACS")


def test_two_class_folders_need_a_positive_one_and_hidden_folders_are_none(tmp_path):
    for n in range(24):
        for name in ["cat", "dog"][n % 2], ".ipynb_checkpoints":
            (tmp_path / f"d{n % 3}" / name).mkdir(parents=True, exist_ok=True)
            (tmp_path / f"d{n % 3}" / name / f"{n}.jpg").write_bytes(jpeg())
    groups = {f"{n}.jpg": ["a", "b", n // 12] for n in range(24)}
    (tmp_path / "data.json").write_text(json.dumps(groups), "utf-8-sig")
    describe = "describe", "--dataset", tmp_path, "--no_shifts", "--hparams", {"image_size": 16}
    assert "--label 'class=cat'" in refusal(*describe)
    assert "dog (12), cat (12); the positive class is 'cat'" in succeed(*describe, "--label", "class=cat")


OWN_DATASET = """
from domainbed_fair.datasets import MultipleDomainDataset
from domainbed_fair.readers.synthetic import biased_frame


class Clinics(MultipleDomainDataset):
    ENVIRONMENTS = ["s2", "s0", "s1"]

    @classmethod
    def read(cls, root, settings):
        return cls.from_frame(biased_frame(600, domains=3), label="label", sensitive="group", domain="site")


class Nameless(Clinics):
    ENVIRONMENTS = []


class Misnamed(Clinics):
    ENVIRONMENTS = ["a", "b"]
"""


def test_a_dataset_of_ones_own(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_DATASET)
    spec, shape = f"{tmp_path / 'mine.py'}:", {"n_hparams": 1, "n_trials": 1, "single_test_envs": True}
    results = domainbed_fair.sweep(f"{spec}Clinics", "ERM", output_dir=tmp_path / "runs", steps=3, **shape)
    assert set(results["dataset"]) == {"Clinics"} and list(results["test_env"].unique())[:3] == [
        "s2",
        "s0",
        "s1",
    ]
    model = domainbed_fair.export(tmp_path / "runs", "ERM", tmp_path / "model", all_domains=True)
    assert len(model.predict(synthetic.biased_frame(5))) == 5
    for name, cause in (
        ("Nameless", "ENVIRONMENTS"),
        ("Misnamed", "not a, b"),
        ("biased_frame", "not a subclass"),
    ):
        assert cause in refusal("describe", "--dataset", spec + name)
