"""Steps against diffusers, priors through their real loaders."""

import copy
import json
import shutil
from functools import partial
from itertools import product, repeat

import pytest
import torch
from diffusers import DDIMInverseScheduler, DDIMScheduler, DDPMScheduler, DiTPipeline, StableDiffusionPipeline
from torch import nn

from harness import HarnessError, registry
from harness.api.stand_ins import StandInPrior, stand_in_batch
from harness.core.patterns import choose
from harness.diffusion.adaptation import whole
from harness.diffusion.pipelines import load_pipeline
from harness.diffusion.sampling import ddim_with_null, invert, tune_null_text
from harness.models.tuning import tune_prior
from harness.models.winograd import use_winograd

close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-3)
BLOCKS = ("down_blocks", "mid_block", "up_blocks")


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


def test_ddim_and_its_inverse_agree_with_diffusers():
    steps, options = StandInPrior().steps(20, last=1), {"clip_sample": False, "steps_offset": 1}
    forward, inverse = DDIMScheduler(**options), DDIMInverseScheduler(**options)
    clipping = DDIMScheduler(steps_offset=1)
    for scheduler in (forward, inverse, clipping):
        scheduler.set_timesteps(20)
    z, epsilon = torch.randn(2, 1, 3, 4, 4)
    assert [step.t for step in steps] == forward.timesteps.tolist()
    for step in steps:
        close(step.ddim(z, epsilon), forward.step(epsilon, step.t, z).prev_sample)
        close(step.ddim_inverse(z, epsilon), inverse.step(epsilon, step.t, z).prev_sample)
        clipped = clipping.step(epsilon, step.t, z, use_clipped_model_output=True).prev_sample
        close(step.ddim(z, step.clip(z, epsilon)), clipped)


def test_the_learned_variance_agrees_with_diffusers():
    steps, scheduler = StandInPrior().steps(10), DDPMScheduler(variance_type="learned_range")
    scheduler.set_timesteps(timesteps=[step.t for step in steps])
    z, epsilon, learned = torch.randn(3, 1, 3, 4, 4).clamp(-1, 1)
    noise = torch.randn(z.shape, generator=torch.Generator().manual_seed(0))
    for step in steps[:-1]:  # OpenAI adds no noise at the last step of any grid; diffusers, only at t = 0
        theirs = scheduler.step(torch.cat([epsilon, learned], 1), step.t, z, torch.Generator().manual_seed(0))
        close(step.ddpm(z, step.clip(z, epsilon), noise, learned), theirs.prev_sample)


def test_class_guidance_moves_a_gaussians_mean_as_predicted():
    # Guiding N(μ, σ²) away from N(0, σ²) with weight g gives N((1 + g)·μ, σ²) at every noise level.
    prior = StandInPrior()
    condition, path = prior.embed(["a class"]).tokens, prior.steps(200)
    ends = []
    for prompt, guidance in ((None, 0), (condition, 2)):
        z = torch.zeros(1, 3, 2, 2)
        for step in path:
            z = step.ddpm(z, prior.predict(z, step, prompt, guidance), torch.zeros_like(z))
        ends.append(z.mean((2, 3)))
    close(ends[1] - ends[0], 3 * condition.mean(1))


def test_null_text_tuning_brings_guided_sampling_back_to_the_image():
    prior = StandInPrior()
    clean, _ = prior.encode(stand_in_batch().images)
    path, condition = prior.steps(20, 5), prior.embed(["a", "b", "c"]).tokens
    trajectory = invert(prior, clean, path, condition)

    def error(updates):
        def schedule(null):
            return repeat((torch.optim.Adam([null], 0.02), updates, 0.0))

        z = trajectory[0]
        for step, null in zip(
            path, tune_null_text(prior, trajectory, path, condition, 6.5, schedule), strict=True
        ):
            z = ddim_with_null(prior, z, step, prior.predict(z, step, condition), null, 6.5)
        return (z - clean).mean((2, 3)).abs().mean()

    assert error(40) < 0.1 * error(0)


def test_attention_is_recorded_without_changing_the_network(tiny_stable_diffusion):
    prior = load_pipeline(tiny_stable_diffusion)
    z, (step,), prompts = (
        torch.randn(2, 4, 16, 16, requires_grad=True),
        prior.steps(10, 1),
        prior.embed(["ab", "c"]),
    )
    processors = dict(prior.denoiser.attn_processors)
    with prior.record_attention() as maps:
        recorded = prior.predict(z, step, prompts.tokens)
    close(recorded, prior.predict(z, step, prompts.tokens))
    assert len(maps) == len(processors)
    assert prior.denoiser.attn_processors == processors
    assert {(each.block, each.is_cross) for each in maps} == set(product(BLOCKS, (False, True)))
    assert all(each.probabilities.requires_grad and len(each.probabilities) == 2 for each in maps)
    assert prompts.words.sum(1).tolist() == [2, 1]


@torch.no_grad()
def test_dit_generates_what_its_pipeline_does(tiny_dit):
    prior, pipeline = load_pipeline(tiny_dit), DiTPipeline.from_pretrained(tiny_dit)
    options = {"guidance_scale": 3, "num_inference_steps": 4, "output_type": "np"}
    theirs = pipeline([207], generator=torch.Generator().manual_seed(0), **options).images
    shape, decode = prior.encode(torch.zeros(1, 3, 16, 16))
    z = torch.randn(shape.shape, generator=torch.Generator().manual_seed(0))
    for step in prior.steps(4, last=0):
        z = step.ddim(z, prior.predict(z, step, prior.condition(torch.tensor([207]), ["dog"]), guidance=2))
    close(decode(z), torch.tensor(theirs).permute(0, 3, 1, 2))


def test_a_pipeline_saved_as_dit_was_published_loads(tiny_dit, tmp_path):
    old = tmp_path / "old"
    DiTPipeline.from_pretrained(tiny_dit).save_pretrained(old, safe_serialization=False)
    config = old / "transformer" / "config.json"
    legacy = {"_class_name": "Transformer2DModel", "cross_attention_dim": None, "num_vector_embeds": None}
    config.write_text(json.dumps(json.loads(config.read_text()) | legacy))
    wanted = registry.find("prior", "dit-xl-256").parameters["weights"].weights.patterns
    names = [each.relative_to(old).as_posix() for each in old.rglob("*.*")]
    assert choose(names, wanted) == sorted(names)
    close(load_pipeline(old).state_dict(), load_pipeline(tiny_dit).state_dict())


def test_attention_maps_are_finer_than_bfloat16(tiny_stable_diffusion):
    prior = tune_prior(load_pipeline(tiny_stable_diffusion), torch.device("cpu"), torch.bfloat16)
    with prior.record_attention() as maps:
        prior.predict(torch.randn(1, 4, 8, 8), prior.steps(10, 1)[0])
    assert all((each.probabilities.sum(-1) - 1).abs().max() < 1e-5 for each in maps)


def adapted_by(prior, rate, steps=10):
    """How far the denoiser's output moves."""
    z, step = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)), prior.steps(80, 8)[0]
    with prior.adapt(partial(torch.optim.Adam, lr=rate, fused=True)) as descend:
        before = prior.predict(z, step).detach()
        for _ in range(steps):
            descend((prior.predict(z, step) - z.flip(1)).square().mean())
        return prior.predict(z, step).detach() - before


@pytest.mark.parametrize("rate", [1e-5, 3e-4])
def test_all_of_an_adaptation_takes_effect_in_bfloat16(tiny_ddpm, rate):
    exact, rounded = (
        adapted_by(tune_prior(load_pipeline(tiny_ddpm), torch.device("cpu"), dtype), rate).norm().item()
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert rounded == pytest.approx(exact, rel=0.1)


def test_stepping_during_the_backward_pass_is_plain_adam(monkeypatch):
    monkeypatch.setattr("harness.diffusion.adaptation._WEIGHTS_AT_ONCE", 1)
    plain = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(2)), nn.Linear(16, 16))
    fast, images = copy.deepcopy(plain).to(memory_format=torch.channels_last), torch.randn(2, 64, 16, 16)
    use_winograd(fast)
    optimiser, untrained = torch.optim.Adam(plain.parameters(), 1e-3, eps=1e-3), plain(images)
    with whole(fast, partial(torch.optim.Adam, lr=1e-3, eps=1e-3, fused=True)) as descend:
        for _ in range(3):
            optimiser.zero_grad()
            plain(images).square().sum().backward()
            optimiser.step()
            descend(fast(images).square().sum())
        close(fast(images), plain(images))
    close(fast(images), untrained)


@pytest.mark.parametrize(("count", "size"), [(7, (16, 20)), (1, (44, 60))])
def test_winograds_convolution_has_the_values_and_gradients_of_the_plain_one(count, size):
    plain, images = nn.Conv2d(64, 96, 3, padding=1), torch.randn(count, 64, *size, requires_grad=True)
    use_winograd(fast := copy.deepcopy(plain))
    assert type(fast) is not nn.Conv2d
    slope = torch.randn(count, 96, *size) / 10
    close(fast(images), plain(images))
    close(*(torch.autograd.grad(each(images), [images, *each.parameters()], slope) for each in (fast, plain)))
