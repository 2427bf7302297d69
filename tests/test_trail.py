"""Each part of TRAIL, and the whole of it through the real loaders."""

import pytest
import torch
from harness.attacks.diffusion.resample import resample
from harness.attacks.diffusion.trail import trail
from torch import nn

import harness
from harness.stand_ins import StandInPrior, stand_in_batch, stand_in_surrogate


def attacked(targeted=False, **settings):
    """The mean objective and squared distance of TRAIL's images on the stand-in models."""
    whole, surrogate = stand_in_batch(targeted), stand_in_surrogate()
    batch = whole[:1]
    usual = {"adaptation_steps": 0, "guidance_scale": 0, "learning_rate": 0.01, "distance_weight": 0}
    images = trail(batch, surrogate, prior=StandInPrior(), **usual | settings)
    return surrogate.margin(images, batch).item(), (images - batch.images).square().mean().item()


def test_trail_without_its_two_terms_is_its_control():
    settings = {"prior": StandInPrior(), "start": 5}
    control = resample(stand_in_batch()[:1], **settings)
    for off in ({"adaptation_steps": 0}, {"adaptation_steps": 3, "learning_rate": 0}):
        assert trail(stand_in_batch()[:1], stand_in_surrogate(), guidance_scale=0, **settings, **off).equal(
            control
        )


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(
    "term",
    [
        {"adaptation_steps": 20},
        {"guidance_scale": 0.3},
        {"guidance_scale": 0.3, "objective": "cross-entropy"},
        {"guidance_scale": 100, "guidance": "variance"},
    ],
    ids=str,
)
def test_adaptation_and_guidance_each_raise_the_objective(term, targeted):
    assert attacked(targeted, **term)[0] > attacked(targeted)[0] + 0.2


@pytest.mark.parametrize("term", [{"adaptation_steps": 20}, {"guidance_scale": 0.5}], ids=str)
def test_the_distance_term_holds_the_image_back(term):
    assert attacked(**term, distance_weight=1000)[1] < 0.9 * attacked(**term)[1]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("pipeline", ["tiny_ddpm", "tiny_stable_diffusion"])
def test_trail_runs_through_the_real_loaders_beside_one_control(run, request, pipeline, precision):
    folder = request.getfixturevalue(pipeline)
    settings = {"prior": folder, "start": 2, "adaptation_steps": [0, 2], "learning_rate": 0.01}
    table = run("trail", set={"trail": settings}, limit=2, precision=precision)
    assert table["attack"].tolist() == ["resample", "trail", "trail"]
    assert set(table["prior"]) == {str(folder)}
    assert table["params"][0]["start"] == 2
    assert table["ssim"].nunique() == 3
    assert table["control_flip_rate"].tolist()[1:] == [table["flip_rate"][0]] * 2


def test_guidance_shifts_a_gaussian_prior_as_the_mathematics_predicts():
    # With log-odds w·x, guided sampling draws from N(0, σ²)·exp(w·z/2), whose mean is σ²·w/2.
    std, slope = 0.2, torch.linspace(-5, 5, 3 * 32 * 32)
    head = nn.Linear(len(slope), 2, bias=False).requires_grad_(False)
    head.weight[0], head.weight[1] = 0, slope
    surrogate = harness.Surrogate([harness.Classifier(nn.Sequential(nn.Flatten(), head), size=32)])

    def sampled(scale):
        batch = harness.Batch(
            torch.full((1, 3, 32, 32), 0.5), torch.tensor([0]), None, ["a"], harness.Rng(["a"])
        )
        settings = {
            "steps": 1000,
            "start": 1000,
            "adaptation_steps": 0,
            "distance_weight": 0,
            "guidance": "variance",
        }
        return (
            2 * trail(batch, surrogate, prior=StandInPrior(std), guidance_scale=scale, **settings).flatten()
            - 1
        )

    # The posterior variance is below β_t in the last steps, which costs about 5% of the shift.
    torch.testing.assert_close(sampled(1) - sampled(0), std**2 * slope / 2, rtol=0.07, atol=1e-4)
