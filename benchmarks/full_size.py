"""The paper preset on full-size models with random weights, so that nothing is downloaded.

On a GPU it times shortened runs against eager float32, and reports peak memory. With `--device meta` it
computes nothing, and gives the arithmetic and the peak size of the tensors instead.
"""

import argparse
import contextlib
import gc
import runpy
import time
import weakref
from functools import partial
from pathlib import Path
from unittest.mock import patch

import timm
import torch
import transformers
from contest import heading, row
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import harness
from harness import registry
from harness.diffusion import adm, pipelines
from harness.models.tuning import tune, tune_for_gradients, tune_prior

ADAM = torch.optim.Adam


def stable_diffusion_2():
    text = transformers.CLIPTextConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=23, num_attention_heads=16
    )
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1}
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    with torch.device("cpu"):
        scheduler = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    parts = {
        DDPMScheduler: scheduler,
        UNet2DConditionModel: UNet2DConditionModel(
            sample_size=64,
            cross_attention_dim=1024,
            attention_head_dim=[5, 10, 20, 20],
            use_linear_projection=True,
        ),
        AutoencoderKL: AutoencoderKL(block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks),
        transformers.CLIPTextModel: transformers.CLIPTextModel(text),
        transformers.AutoTokenizer: transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=77),
    }
    with contextlib.ExitStack() as patches:
        for kind, part in parts.items():
            patches.enter_context(patch.object(kind, "from_pretrained", return_value=part))
        return pipelines.StableDiffusion(Path())


def guided_diffusion(classes):
    with (
        patch.object(adm, "load_unet", lambda file: adm.build_unet(256, classes)),
        patch.object(adm, "load_classifier", lambda file: adm.NoisyClassifier(128)),
        patch.object(adm, "linear_schedule", lambda: SCHEDULE),
    ):
        return adm.ConditionalAdm(None, None) if classes else adm.Adm(None)


SCHEDULE = adm.linear_schedule()
# Each with its prior, its batch size, and the settings that shorten it.
CASES = {
    "trail": (stable_diffusion_2, 1, {"adaptation_steps": 2}),
    "trail-lora": (stable_diffusion_2, 8, {"rounds": 1}),
    "diffattack": (stable_diffusion_2, 4, {"iterations": 2, "start": 1}),
    "scoreadv": (
        partial(guided_diffusion, 1000),
        8,
        {"steps": 4, "guided_steps": 2, "cycles": 1, "saliency": "grad-cam", "reference": False},
    ),
    "diffpure": (partial(guided_diffusion, None), 8, {"timestep": 2, "steps": 2}),
}


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.total, self.peak = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.is_meta and each.untyped_storage() not in self.live:
                self.live.add(storage := each.untyped_storage())
                self.total += storage.nbytes()
                weakref.finalize(storage, self.release, storage.nbytes())
        self.peak = max(self.peak, self.total)
        return result

    def release(self, size):
        self.total -= size


def prepared(name, device, tuned, **values):
    """A function that does the case's work, and how many images that is."""
    build, count, shorter = CASES[name]
    component = registry.find("defense" if name == "diffpure" else "attack", name)
    model = (
        harness.Classifier(timm.create_model("resnet50"), classes=["class"] * 1000)
        .eval()
        .requires_grad_(False)
    )
    if tuned and device.type != "meta":  # tuning compares outputs, and there are none
        model = tune_for_gradients(tune(model.to(device)), torch.bfloat16, "resnet50")
    with torch.device(device):
        prior = build().eval().requires_grad_(False)
    prior, count = (tune_prior(prior, device, torch.bfloat16), count) if tuned else (prior, 1)
    ids, labels = [str(n) for n in range(count)], torch.zeros(count, dtype=torch.long, device=device)
    batch = harness.Batch(
        torch.rand(count, 3, 224, 224, device=device), labels, labels + 1, ids, harness.Rng(ids, device)
    )
    inputs = (
        (batch.images, batch.rng) if name == "diffpure" else (batch, harness.Surrogate([model.to(device)]))
    )
    return partial(
        component.function, *inputs, **component.defaults_under("paper") | shorter | values | {"prior": prior}
    ), count


def llava(device):
    """LLaVA-1.5-7B on one image and two questions, as it judges."""
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(
            transformers.LlavaConfig(), dtype=torch.bfloat16
        )
        pixels, words = torch.rand(1, 3, 336, 336).bfloat16(), torch.rand(2, 576 + 30, 4096).bfloat16()

    @torch.no_grad()
    def judge():
        model.get_image_features(pixel_values=pixels)
        model(inputs_embeds=words, logits_to_keep=1, use_cache=False)

    return judge, 1


def unfused(**forced):
    return patch("torch.optim.Adam", lambda *given, fused=None, **options: ADAM(*given, **options, **forced))


def timed(make, device):
    """Seconds per image after a first call, and the most gigabytes that the allocator held."""
    gc.collect()  # the last case's models
    work, count = make()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    for _ in range(2):
        torch.cuda.synchronize(device)
        started = time.perf_counter()
        work()
        torch.cuda.synchronize(device)
    return (time.perf_counter() - started) / count, torch.cuda.max_memory_reserved(device) / 1e9


def on_a_gpu(device):
    """`trail-lora` is set against plain TRAIL, and both take a quarter of their adaptation."""
    longer, eager = {"trail": {"adaptation_steps": 25}, "trail-lora": {"rounds": 3}}, {}
    heading("Shortened", "Eager float32, s/image", "Ours", "Peak GB")
    for name in CASES:
        make, plain = partial(prepared, name, device, **longer.get(name, {})), name.removesuffix("-lora")
        if name == plain:
            with unfused():
                eager[name], _ = timed(partial(make, tuned=False), device)
        own, peak = timed(partial(make, tuned=True), device)
        row(f"`{name}`", eager[plain], f"{eager[plain] / own:.2f}×", peak)
    own, peak = timed(partial(llava, device), device)
    row("`llava-1.5-7b`", "", f"{own:.3f} s/image", peak)


def by_shapes(device):
    shapes_only = runpy.run_path(str(Path(__file__).parent.parent / "tests" / "shapes_only.py"))["ShapesOnly"]
    heading("Shortened", "Images", "Surrogate gradients each", "TFLOP each", "Peak GB of tensors")
    makers = {name: partial(prepared, name, device, True) for name in CASES} | {
        "llava-1.5-7b": partial(llava, device)
    }
    for name, make in makers.items():
        with LiveBytes() as memory, shapes_only(), unfused(foreach=False):
            work, count = make()
            memory.peak = 0  # loading in float32 is done on the CPU
            with FlopCounterMode(display=False) as counter:
                work()
        gradients = sum(getattr(each, "gradients", 0) for each in getattr(work, "args", ()))
        row(
            f"`{name}`",
            str(count),
            gradients / count,
            counter.get_total_flops() / count / 1e12,
            memory.peak / 1e9,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    chosen = parser.parse_args().device
    (by_shapes if chosen.type == "meta" else on_a_gpu)(chosen)
