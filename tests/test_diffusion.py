"""Steps against diffusers, priors through their real loaders, and each part of TRAIL."""

import json
import shutil
from functools import partial

import pytest
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from harness.attacks.diffusion.resample import resample
from harness.attacks.diffusion.trail import trail

from harness import HarnessError
from harness.contract import StandInPrior, stand_in_batch, stand_in_surrogate
from harness.diffusion.pipelines import load_pipeline
from harness.models.tuning import tune_prior


def test_steps_agree_with_diffusers():
    steps = StandInPrior().steps(80, 8)
    scheduler = DDPMScheduler(clip_sample=False)
    scheduler.set_timesteps(timesteps=[step.t for step in steps])
    z, epsilon = torch.randn(2, 1, 3, 4, 4)
    noise = torch.randn(z.shape, generator=torch.Generator().manual_seed(0))
    assert steps[0].t == 99
    for step in steps:
        theirs = scheduler.step(epsilon, step.t, z, torch.Generator().manual_seed(0))
        torch.testing.assert_close(step.ddpm(z, epsilon, noise), theirs.prev_sample, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(step.estimate_clean(z, epsilon), theirs.pred_original_sample)
        torch.testing.assert_close(
            step.add_noise(z, noise), scheduler.add_noise(z, noise, torch.tensor(step.t))
        )


def test_sampling_a_gaussian_prior_gives_its_spread():
    prior, generator = StandInPrior(std=0.5), torch.Generator().manual_seed(0)
    z = torch.randn(1, 3, 64, 64, generator=generator)
    for step in prior.steps(1000):
        z = step.ddpm(z, prior.predict(z, step), torch.randn(z.shape, generator=generator))
    assert z.std().item() == pytest.approx(0.5, abs=0.015)


def test_a_depth_beyond_the_grid_is_refused(run, tiny_ddpm):
    with pytest.raises(HarnessError, match=r"start \(9\) ≤ steps \(8\)"):
        run("resample", set={"resample": {"prior": tiny_ddpm, "steps": 8, "start": 9}})


def test_the_pixel_codec_keeps_the_photos_detail(tiny_ddpm):
    images = 0.25 + 0.5 * torch.rand(2, 3, 40, 40)
    z, decode = load_pipeline(tiny_ddpm).encode(images)
    assert z.shape == (2, 3, 16, 16)
    assert decode(z).equal(images)
    torch.testing.assert_close(decode(z + 0.2), images + 0.1)


@torch.no_grad()
def test_stable_diffusion_matches_its_pipeline(tiny_stable_diffusion, tmp_path):
    prior, pipeline = (
        load_pipeline(tiny_stable_diffusion),
        StableDiffusionPipeline.from_pretrained(tiny_stable_diffusion),
    )
    images, (step,) = torch.rand(1, 3, 32, 32), prior.steps(10, 1)
    z, decode = prior.encode(images)
    prompt, _ = pipeline.encode_prompt("", "cpu", 1, False)
    output = pipeline.unet(z, step.t, prompt).sample
    torch.testing.assert_close(z, 0.18215 * pipeline.vae.encode(2 * images - 1).latent_dist.mean)
    torch.testing.assert_close(prior.predict(z, step), output)
    torch.testing.assert_close(
        decode(z), pipeline.image_processor.postprocess(pipeline.vae.decode(z / 0.18215).sample, "pt")
    )
    assert step.alpha_bar == pytest.approx(pipeline.scheduler.alphas_cumprod[step.t].item())

    config = shutil.copytree(tiny_stable_diffusion, tmp_path / "v") / "scheduler" / "scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"prediction_type": "v_prediction"}))
    clean = (
        DDPMScheduler.from_pretrained(config.parent, clip_sample=False)
        .step(output, step.t, z)
        .pred_original_sample
    )
    torch.testing.assert_close(step.estimate_clean(z, load_pipeline(tmp_path / "v").predict(z, step)), clean)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adaptation_learns_from_small_steps_and_is_undone_even_by_an_error(tiny_ddpm, dtype):
    prior = tune_prior(load_pipeline(tiny_ddpm), torch.device("cpu"), dtype)
    z, (step,) = torch.randn(1, 3, 16, 16), prior.steps(10, 1)
    before = prior.predict(z, step)

    def adapt_and_fail():
        with prior.adapt(partial(torch.optim.Adam, lr=3e-5, fused=True)) as descend:
            for _ in range(30):
                descend(prior.predict(z, step).square().mean())
            raise OverflowError((prior.predict(z, step).square().mean() / before.square().mean()).item())

    with pytest.raises(OverflowError) as raised:
        adapt_and_fail()
    assert raised.value.args[0] < 0.85
    assert prior.predict(z, step).equal(before)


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
