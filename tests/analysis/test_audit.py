import json

import pytest

import fedens
from fedens.cli import main

SMALL = {"dim": 16, "width": 16, "activation": "tanh", "steps": 1}


def errors(**settings):
    attacks = fedens.audit(model=SMALL, **settings).summary()["attacks"]
    return {name: found["mse"] for name, found in attacks.items()}


def test_one_row_leaks_exactly_and_only_noise_hides_it():
    found = errors(iterations=60)
    assert max(found["plain"], found["clipped"]) < 1e-10
    assert found["clipped and noised"] > found["mean of the data"] > 0.3


def test_several_rows_and_steps_are_replayed_and_matched():
    local = {"batch_size": 1, "momentum": 0.5}
    found = errors(rows=2, local=local, partition="iid", iterations=60)
    assert found["plain"] < 0.01 * found["mean of the data"]


def test_too_little_noise_is_shown_to_leak():
    found = errors(privacy={"noise": 0.01}, iterations=40)
    assert found["clipped and noised"] < 0.5 * found["mean of the data"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"local": {"optimizer": "adam"}}, "cannot replay"),
        ({"local": {"epochs": 100}}, "at most 64 local steps"),
        ({"rows": 0}, "from 1 to 64"),
        ({"target": "nobody"}, "Unknown client"),
    ],
)
def test_an_attack_that_would_prove_nothing_is_refused(settings, reason):
    with pytest.raises(fedens.InputError, match=reason):
        errors(**settings)


def test_the_command_prints_a_table_or_json(capsys):
    command = ["audit", "--target", "03", "--iterations", "2"]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["client"] == "03"
    assert main(command) == 0
    assert "clipped and noised" in capsys.readouterr().out
