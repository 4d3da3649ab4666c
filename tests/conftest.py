import os
from pathlib import Path

import pytest
import torch
from helpers import write_table

from domainbed_fair.readers import synthetic

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    os.environ["DOMAINBED_FAIR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("DOMAINBED_FAIR_DATA"):
        pytest.skip("set DOMAINBED_FAIR_DATA to a folder with the real data")
    return Path(os.environ["DOMAINBED_FAIR_DATA"])


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Four sites, with a label that depends on the group."""
    return write_table(synthetic.biased_frame(4000), tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="session")
def image_table(tmp_path_factory):
    return synthetic.write_images(synthetic.biased_frame(240, domains=3), tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session", autouse=True)
def terminal():
    """Lines break at the same words on every machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "120")
        yield
