"""The attack `coarse`, and the colour difference that it is judged by."""

from dataclasses import replace

import pytest
import timm
import torch
from harness.attacks.coarse.allowance import Allowance
from harness.attacks.coarse.attack import coarse
from harness.attacks.coarse.decay import Decay, blocks_of
from harness.attacks.coarse.softening import SoftGates, at_lower_resolution
from torch import nn

import harness
from harness.api.stand_ins import stand_in_batch, stand_in_surrogate
from harness.metrics.colour import ciede
from harness.metrics.quality import distances
from harness.pixels import resize


def plain(*colour):
    return torch.tensor(colour).view(1, -1, 1, 1).expand(1, -1, 4, 4)


def test_colour_difference_has_the_known_values():
    images = torch.cat([plain(1.0, 1.0, 1.0), plain(1.0, 0.0, 0.0), plain(0.2, 0.4, 0.6)])
    clean = torch.cat([plain(0.0, 0.0, 0.0), plain(0.0, 0.0, 1.0), plain(0.2, 0.4, 0.6)])
    assert ciede(images, clean).tolist() == pytest.approx([100, 52.88, 0], abs=0.01)


def test_colour_difference_is_a_mean_over_pixels_and_takes_grey():
    half_white = torch.tensor([0.0, 1.0]).view(1, 1, 1, 2)
    assert ciede(half_white, torch.zeros_like(half_white)).item() == pytest.approx(50, abs=0.01)


def rounded(images):
    return (255 * images).round() / 255


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("channels", "size"), [(3, (32, 32)), (1, (28, 28)), (3, (150, 120))])
@pytest.mark.parametrize(("ssim", "psnr"), [(0.915, 26), (0.99, 10), (0.3, 35)])
def test_each_rounded_image_keeps_both_floors_and_reaches_one(channels, size, ssim, psnr):
    batch = stand_in_batch()
    batch = replace(batch, images=rounded(resize(batch.images[:, :channels], size)))
    images = coarse(batch, stand_in_surrogate(), ssim=ssim, psnr=psnr, steps=2, scale=1)
    found = distances(rounded(images), batch.images)
    used = torch.maximum((1 - found["ssim"]) / (1 - ssim), 10 ** ((psnr - found["psnr"]) / 10))
    assert ((used > 0.9) & (used <= 1 + 1e-4)).all()


@pytest.mark.parametrize("targeted", [False, True])
def test_it_meets_the_goal_on_its_surrogate(targeted):
    batch, surrogate = stand_in_batch(targeted), stand_in_surrogate()
    assert surrogate.is_fooled(coarse(batch, surrogate, ssim=0.3, psnr=14, scale=1, steps=50), batch).all()


def test_scale_multiplies_the_change():
    clean = stand_in_batch().images
    half, whole = (
        coarse(stand_in_batch(), stand_in_surrogate(), ssim=0.1, psnr=26, scale=each) for each in (0.5, 1)
    )
    assert distances(half, clean)["l2"] == pytest.approx(distances(whole, clean)["l2"] / 2, rel=0.03)


def test_the_change_goes_to_texture_and_to_lightness():
    image = torch.full((1, 3, 32, 32), 0.5)
    image[..., 16:] += 0.15 * noise(32, 16)
    change = Allowance(image, 0.1, 0.1, 0.1).steepest(noise(1, 3, 32, 32))
    assert change[..., 20:].std() > 3 * change[..., :12].std()
    # White noise has twice as much energy in colour as in lightness.
    lightness = change.mean(1, keepdim=True)
    assert (change - lightness).square().mean() < lightness.square().mean()


def test_the_direction_converges_on_the_solution():
    allowance, slope = Allowance(stand_in_batch().images, 0.1, 0.1, 0.1), noise(3, 3, 32, 32)
    for _ in range(10):
        direction = allowance.steepest(slope)
    assert (allowance.cost(direction) - slope).norm() < 0.01 * slope.norm()


def test_a_broken_gradient_does_not_pass_for_an_attack():
    allowance = Allowance(images := stand_in_batch().images, 0.1, 0.1, 0.1)
    zero, broken = (
        allowance.apply(allowance.fill(allowance.steepest(torch.full_like(images, each)), 4))
        for each in (0, torch.nan)
    )
    assert zero.equal(images)
    assert broken.isnan().all()


@pytest.mark.parametrize("inplace", [False, True])
def test_soft_gates_keep_the_values_and_open_the_closed_side(inplace):
    x = torch.tensor([-1.0, 1.0]).view(1, 2, 1, 1).requires_grad_()
    with SoftGates(0.5):
        y = nn.ReLU(inplace)(x.clone())
    y.sum().backward()
    assert y.flatten().tolist() == [0, 1]
    assert x.grad.flatten().tolist() == pytest.approx([0.1192, 0.8808], abs=1e-4)


def test_only_a_network_that_takes_any_size_runs_smaller_and_only_for_a_while():
    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    fixed = nn.Sequential(nn.Flatten(), nn.Linear(3 * 224**2, 3))
    models = [harness.Classifier(pooled), harness.Classifier(fixed), harness.Classifier(pooled, size=32)]
    with at_lower_resolution(harness.Surrogate(models), 0.75, stand_in_batch().images):
        assert [each.size[0] for each in models] == [168, 224, 32]
    assert [each.size[0] for each in models] == [224, 224, 32]


class Doubling(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Identity()

    def forward(self, x):
        return x + self.branch(x)


def test_decay_passes_on_a_share_of_the_change_and_only_while_it_is_entered():
    network = nn.Sequential(Doubling(), Doubling(), Doubling(), nn.Flatten())
    surrogate = harness.Surrogate([harness.Classifier(network, size=None)])
    clean, changed = torch.full((1, 3, 1, 1), 0.25), torch.full((1, 3, 1, 1), 0.75).requires_grad_()
    with Decay(surrogate, 0.25, clean) as decay:
        decay.around(clean)
        assert surrogate(changed).tolist() == [[8 * (0.25 + 0.25 * 0.5)] * 3]
        assert surrogate(changed.detach()).tolist() == [[6] * 3]
    assert surrogate(changed).tolist() == [[6] * 3]


@pytest.mark.parametrize(
    ("name", "count"), [("resnet18", 8), ("mobilenetv2_050", 17), ("vit_tiny_patch16_224", 12), ("vgg11", 0)]
)
def test_the_blocks_of_common_networks_are_found(name, count):
    with torch.device("meta"):
        model = timm.create_model(name).eval()
        assert len(blocks_of(model, torch.zeros(1, 3, 224, 224))) == count
