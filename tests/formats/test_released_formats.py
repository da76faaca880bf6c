"""Folders that released versions wrote must open whole. Add one for each version; edit none."""

import shutil
from pathlib import Path

import pytest

import fedens
from fedens.federation.storage.folder import FORMAT_VERSION

# What each version's own code gave: for two rows, and in round 12 of the resumed run.
PROBABILITIES = {1: [0.4650072, 0.7532107], 2: [0.4724825, 0.7872009]}
LATER_LOSS = {1: 0.369911, 2: 0.326051}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def version(request):
    return request.param


@pytest.fixture
def stored(version, tmp_path):
    return shutil.copytree(Path(__file__).with_name(f"version-{version}"), tmp_path / "old")


def test_the_model_predicts_as_it_did(stored, version):
    model = fedens.load(stored / "run")
    assert model.classes == ["big", "small"]
    found = model.predict_proba(stored / "rows.csv")[:2, 0]
    assert found == pytest.approx(PROBABILITIES[version], abs=1e-5)


def test_the_run_goes_on_from_its_checkpoint(stored, version, run):
    resumed = fedens.resume(stored / "run", rounds=12)
    assert resumed.metrics[-1]["train_loss"] == pytest.approx(LATER_LOSS[version], rel=1e-3)
    unbroken = run(stored / "run" / "experiment.toml")
    losses = [[line["train_loss"] for line in each.metrics] for each in (resumed, unbroken)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)
    assert fedens.report(resumed.folder).is_file()


def test_a_later_format_is_refused(stored):
    summary = stored / "run" / "summary.json"
    summary.write_text(summary.read_text().replace('"format_version": ', '"format_version": 9'))
    with pytest.raises(fedens.InputError, match="Upgrade fedens"):
        fedens.report(stored / "run")
