"""The speed table: each kind of work beside its peer, in one run, on the same photos and weights."""

import argparse
import contextlib
import copy
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peers
import torch
from contest import (
    DEVICE,
    HARDWARE,
    batch,
    heading,
    loader,
    photos,
    plain,
    race,
    row,
    seconds,
    setting,
    surrogate,
)
from harness.attacks.gradient import basic
from PIL import Image

import harness
from harness import registry
from harness.pixels import resize, to_bytes
from harness.scheduler import jobs

HARNESS = [sys.executable, "-P", "-m", "harness"]
SIZES = [32, 64] if DEVICE.type == "cuda" else [4, 8]
CNN, *_ = SURROGATES = "resnet50-a1", "mobilenet-v2", "vit-b16"
RATIOS = "Fastest peer", "Its s/image", f"Ours, {HARDWARE.precision}", "Ours, fp32"


def ours(name, victim, precision="auto", **values):
    attack = setting("attack", name, **values)
    model, arguments = surrogate(victim, precision), loader(precision).arguments(attack)
    size = attack.component.batch_size

    def function(images, labels):
        whole = batch(images, labels, targeted=name == "scoreadv")
        for start in range(0, len(whole), size or len(whole)):
            attack.component.function(whole[start : start + (size or len(whole))], model, **arguments)

    return function


def gradients(options):
    """Every gradient costs the same, so few steps and copies show the ratio of the full attack."""
    steps, copies = 2, 2
    more = {
        "si-fgsm": {"scales": copies},
        "vmi-fgsm": {"neighbours": copies},
        "admix": {"partners": 1},
        "s2i-fgsm": {"copies": copies},
        "bsr": {"copies": copies},
    }
    heading("Attack", *RATIOS)
    theirs = peers.versions(plain(CNN), DEVICE, steps, copies)
    for name in [*theirs["torchattack"], "apgd"]:
        values = more.get(name, {}) | ({} if name == "fgsm" else {"steps": steps})
        rivals = {library: own[name] for library, own in theirs.items() if name in own}
        row(f"`{name}`", *against(rivals, name, CNN, values, options.rounds))


def surrogates(options):
    """With a round more, in which everyone warms up."""
    heading("`mi-fgsm`, 3 steps", *RATIOS)
    for victim in SURROGATES:
        rivals = {"torchattacks": peers.from_torchattacks(plain(victim), 3)["mi-fgsm"]}
        row(f"`{victim}`", *against(rivals, "mi-fgsm", victim, {"steps": 3}, options.rounds + 1))


def against(rivals, name, victim, values, rounds):
    own = {precision: ours(name, victim, precision, **values) for precision in ("auto", "fp32")}
    times = race(rivals | own, SIZES, rounds)
    best = min(rivals, key=times.get)
    return best, times[best], *(f"{times[best] / times[each]:.2f}×" for each in own)


def profile(options):
    """Where a gradient's time goes, and how near that is to the processor's own rate."""
    from torch.utils.flop_counter import FlopCounterMode

    square = torch.ones(2048, 2048, dtype=HARDWARE.dtype, device=DEVICE)
    rate = 2 * 2048**3 / min(seconds(torch.mm, square, square) for _ in range(10))
    print(f"\nMatrix rate: {rate / 1e9:.0f} GFLOP/s")
    heading("Work", "Images", "Seconds", "Arithmetic alone", "Largest shares")
    cases = {f"`mi-fgsm` on `{each}`": (ours("mi-fgsm", each, steps=1), 8) for each in SURROGATES}
    cases["`trail`"] = ours("trail", "resnet50-a1", adaptation_steps=2), 1
    for name, (function, count) in cases.items():
        # The counter's hooks for telling modules apart do not work with `autograd.grad`.
        with (
            patch("torch.utils.module_tracker.register_multi_grad_hook"),
            FlopCounterMode(display=False) as counter,
        ):
            function(*photos(count))
        taken = min(seconds(function, *photos(count)) for _ in range(2))
        with torch.profiler.profile() as profiler:
            function(*photos(count))
        events = sorted(profiler.key_averages(), key=lambda each: -each.self_cpu_time_total)
        total = sum(each.self_cpu_time_total for each in events)
        shares = ", ".join(
            f"{each.key.removeprefix('aten::')} {each.self_cpu_time_total / total:.0%}" for each in events[:4]
        )
        row(name, str(count), taken, counter.get_total_flops() / rate, shares)


@contextlib.contextmanager
def dataset(count):
    """The sample photos at 299 pixels, as in nips17, repeated under other names and shifted a little."""
    images, labels = photos(count)
    with tempfile.TemporaryDirectory() as name:
        for number, image in enumerate(images):
            Image.fromarray(to_bytes(image.roll(number // 20, 2))).resize((299, 299)).save(
                f"{name}/{number}.png"
            )
        lines = (f"{number}.png,{label}\n" for number, label in enumerate(labels.tolist()))
        Path(name, "labels.csv").write_text("filename,label\n" + "".join(lines))
        yield Path(name)


def process(*command):
    return seconds(partial(subprocess.run, list(map(str, command)), check=True, capture_output=True))


def whole_runs(options):
    """What each further image costs, with decoding, storing and judging, against the peer's generating."""
    victim, few, many = "resnet50-a1", 8, options.images
    peer = race({"peer": peers.from_torchattacks(plain(victim), 10)["mi-fgsm"]}, SIZES, 2)["peer"]
    print(f"\ntorchattacks generates an image in {peer:.2f} s.")
    heading("`mi-fgsm`", f"{few} images, s", f"{many} images, s", "Each further image, against the peer")
    with dataset(many) as folder:

        def cli(count):
            flags = ["--attack", "mi-fgsm", "--victims", victim, "--surrogate", victim, "--dataset", folder]
            return process(*HARNESS, "run", *flags, "--limit", count, "--workspace", folder / f".cli{count}")

        def python(count):
            own = {
                "surrogate": victim,
                "dataset": folder,
                "limit": count,
                "workspace": folder / f".api{count}",
            }
            return seconds(partial(harness.run, "mi-fgsm", victim, **own))

        for name, way in (("CLI", cli), ("Python", python)):
            short = way(few)
            with in_models() as spent:
                long = way(many)
            row(name, short, long, f"{peer * (many - few) / (long - short):.2f}×")
    shares = ", ".join(f"{name} {each / long:.1%}" for name, each in spent.items())
    print(f"\nOf the long Python run: {shares}, and all else {1 - sum(spent.values()) / long:.1%}.")


@contextlib.contextmanager
def in_models():
    """The seconds spent attacking, judging and measuring. The rest is loading, decoding and storing."""
    spent = Counter()

    def clocked(name, function):
        def wrapper(*arguments, **keywords):
            started = time.perf_counter()
            result = function(*arguments, **keywords)
            HARDWARE.synchronise()
            spent[name] += time.perf_counter() - started
            return result

        return wrapper

    places = {
        "attacking": (basic, "ascend"),
        "judging": (harness.Guarded, "__call__"),
        "image metrics": (jobs, "distortion"),
    }
    with contextlib.ExitStack() as patches:
        for name, (owner, attribute) in places.items():
            patches.enter_context(patch.object(owner, attribute, clocked(name, getattr(owner, attribute))))
        yield spent


def grid(options):
    attacks, victims = "fgsm,pgd,mi-fgsm,di-fgsm", ["resnet50-a1", "resnet18", "mobilenet-v2", "vit-b16"]
    checkpoints = ",".join(registry.find("victim", each).defaults["weights"] for each in victims)
    heading("4 attacks × 4 victims × 3 defenses", "The peer's script, s", "Ours, s", "Ratio")
    for count in sorted({8, options.grid_images}):
        with dataset(count) as folder:
            flags = ["--attack", attacks, "--victims", ",".join(victims), "--surrogate", victims[0]]
            flags += [
                "--defenses",
                "none,jpeg,bit-red",
                "--dataset",
                folder,
                "--workspace",
                folder / ".results",
            ]
            own = process(*HARNESS, "run", *flags)
            theirs = process(
                sys.executable, peers.__file__, folder, count, SIZES[-1], DEVICE, attacks, checkpoints
            )
        row(f"{count} images", theirs, own, f"{theirs / own:.2f}×")


def saliency(options):
    from torchcam.methods import ScoreCAM

    heading("Score-CAM, all channels", "torchcam, s/image", "Ours", "Correlation of the maps")
    network, (images, labels) = plain("resnet18"), photos(2)
    theirs, own = [], []
    with ScoreCAM(network, "1.layer4") as extractor, torch.no_grad():
        peer = sum(
            seconds(lambda x=x, y=y: theirs.extend(extractor(y, network(x))))
            for x, y in zip(images.split(1), labels.tolist(), strict=True)
        )
    model = surrogate("resnet18")
    taken = seconds(lambda: own.extend(model.saliency(batch(images, labels), "score-cam")))
    pairs = (
        torch.stack([resize(a[None], 224).flatten(), b.flatten()]) for a, b in zip(theirs, own, strict=True)
    )
    row("`resnet18`", peer / 2, f"{peer / taken:.2f}×", min(each.corrcoef()[0, 1].item() for each in pairs))


def diffusion(options):
    """Against the same code on untuned float32 models, one image at a time, with torch's default Adam."""
    eager = harness.Surrogate([harness.Classifier(copy.deepcopy(plain("resnet50-a1")).requires_grad_(False))])
    untuned, plain_seconds = setting("prior", "ddpm-cifar10-32"), {}
    prior = untuned.component.function(**loader().arguments(untuned)).eval().requires_grad_(False).to(DEVICE)
    heading("Small preset", "Images", "Eager float32, s/image", "Ours")
    for name, count in (("trail", 1), ("scoreadv", 4), ("diffattack", 2), ("trail-lora", SIZES[-1])):
        attack, (images, labels) = setting("attack", name), photos(count)
        whole = batch(images, labels, targeted=name == "scoreadv")
        if name != "trail-lora":
            function = partial(attack.component.function, **attack.values | {"prior": prior})
            with patch(
                "torch.optim.Adam", lambda weights, lr, fused, adam=torch.optim.Adam: adam(weights, lr)
            ):
                plain_seconds[name] = sum(seconds(function, whole[[n]], eager) for n in range(count)) / count
        baseline = plain_seconds[name.removesuffix("-lora")]
        row(
            f"`{name}`",
            str(count),
            baseline,
            f"{baseline * count / seconds(ours(name, 'resnet50-a1'), images, labels):.2f}×",
        )

    defense, (images, _) = setting("defense", "diffpure"), photos(4)
    tuned = partial(defense.component.function, **loader().arguments(defense))
    with torch.no_grad():
        baseline = sum(
            seconds(partial(tuned, prior=prior), each, harness.Rng("a", DEVICE)) for each in images.split(1)
        )
        row(
            "`diffpure`",
            "4",
            baseline / 4,
            f"{baseline / seconds(tuned, images, harness.Rng('abcd', DEVICE)):.2f}×",
        )


PARTS = {
    each.__name__: each for each in (gradients, surrogates, profile, whole_runs, grid, saliency, diffusion)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(PARTS), help="some of: %(default)s")

    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--grid-images", type=int, default=16)
    options = parser.parse_args()
    print(f"{HARDWARE.name}, torch {torch.__version__}")
    for part in options.only.split(","):
        PARTS[part](options)
