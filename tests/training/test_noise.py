import numpy as np
import pytest
import torch
from torch import nn

from fedens.randomness import keyed_bits
from fedens.training.noise import KeyedDropout, crop_and_flip

KEYS = keyed_bits(0, "test", np.arange(2))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_has_the_right_rate_and_independent_masks(p):
    masks = []
    for key in (KEYS[:1], KEYS[1:]):
        with KeyedDropout(key):
            masks += [nn.Dropout(p)(torch.ones(400, 250)).flatten() for _ in range(2)]
    for mask in masks:
        assert mask.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
        assert (mask == 0).float().mean() == pytest.approx(p, abs=0.006)
    correlations = torch.stack([*masks, masks[0].roll(1), masks[0].roll(250)]).corrcoef()
    assert (correlations - torch.eye(6)).abs().max() < 0.015


def test_channel_dropout_drops_whole_channels_and_the_extremes_hold():
    x = torch.ones(8, 8, 3, 3)
    with KeyedDropout(KEYS[:1]):
        assert nn.Dropout2d()(x).mean((2, 3)).unique().tolist() == [0, 2]
        assert not nn.Dropout(1.0)(x).any()
        assert nn.Dropout().eval()(x) is x


def test_augmentation_draws_every_shift_and_mirror_and_nothing_else():
    image = torch.arange(1.0, 257).view(2, 8, 16)
    padded = nn.functional.pad(image, (2, 2, 1, 1))
    crops = [padded[:, top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    allowed = torch.stack([*crops, *(crop.flip(2) for crop in crops)])
    drawn = crop_and_flip(image.expand(2, 200, -1, -1, -1), KEYS)
    assert torch.equal(drawn.flatten(0, 1).unique(dim=0), allowed.unique(dim=0))
    assert not torch.equal(drawn[0], drawn[1])
