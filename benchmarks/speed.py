"""The speed table: each kind of work beside its peer, in one run, on the same photos and weights."""

import argparse
import copy
from functools import partial
from unittest.mock import patch

import peers
import torch
from contest import (
    DEVICE,
    HARDWARE,
    SIZES,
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
from runs import grid, whole_runs

import harness
from harness.pixels import resize

CNN, *_ = SURROGATES = "resnet50-a1", "mobilenet-v2", "vit-b16"
# The peer's precision, and ours.
PAIRS = [("fp32", "fp32"), *[("bf16", "bf16"), ("fp32", "bf16")] * (HARDWARE.precision == "bf16")]
RATIOS = "Fastest peer", "Its s/image", *(f"Our {own} against its {theirs}" for theirs, own in PAIRS)


def ours(name, victim, precision="auto", **values):
    attack = setting("attack", name, **values)
    model, arguments = surrogate(victim, precision), loader(precision).arguments(attack)
    size = attack.component.batch_size

    def function(images, labels):
        whole = batch(images, labels, targeted=name == "scoreadv")
        for start in range(0, len(whole), size or len(whole)):
            attack.component.function(whole[start : start + (size or len(whole))], model, **arguments)

    return function


def purifier(**replaced):
    defense = setting("defense", "diffpure")
    function = partial(defense.component.function, **loader().arguments(defense) | replaced)
    return torch.no_grad()(lambda images, labels: function(images, batch(images, labels).rng))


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
    contenders = {}
    for precision in {own for _, own in PAIRS}:
        cast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bf16")
        contenders |= {(library, precision): cast(attack) for library, attack in rivals.items()}
        contenders["ours", precision] = ours(name, victim, precision, **values)
    times = race(contenders, SIZES, rounds)
    best = min(rivals, key=lambda library: times[library, "fp32"])
    ratios = (min(times[each, theirs] for each in rivals) / times["ours", own] for theirs, own in PAIRS)
    return best, times[best, "fp32"], *(f"{each:.2f}×" for each in ratios)


def profile(options):
    """Where a gradient's time goes, and how near that is to the processor's own rate."""
    from torch.utils.flop_counter import FlopCounterMode

    square = torch.ones(2048, 2048, dtype=HARDWARE.dtype, device=DEVICE)
    rate = 2 * 2048**3 / min(seconds(torch.mm, square, square) for _ in range(10))
    print(f"\nMatrix rate: {rate / 1e9:.0f} GFLOP/s")
    heading("Work", "Images", "Seconds", "Arithmetic alone", "Largest shares")
    cases = {f"`mi-fgsm` on `{each}`": (ours("mi-fgsm", each, steps=1), 8) for each in SURROGATES}
    cases["`trail`"] = ours("trail", "resnet50-a1", adaptation_steps=2), 1
    cases["`diffattack`"] = ours("diffattack", "resnet50-a1", iterations=1), 4
    cases["`diffpure`"] = purifier(), 1
    cases["Score-CAM"] = lambda *given: surrogate("resnet18").saliency(batch(*given), "score-cam", 64), 1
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
    cases = {"trail": 1, "scoreadv": 4, "diffattack": 4, "trail-lora": SIZES[-1]}
    for name in options.methods.split(","):
        attack, (images, labels) = setting("attack", name), photos(count := cases[name])
        whole = batch(images, labels, targeted=name == "scoreadv")
        if name != "trail-lora":
            function = partial(attack.component.function, **attack.values | {"prior": prior})
            with patch(
                "torch.optim.Adam", lambda weights, lr, fused, adam=torch.optim.Adam: adam(weights, lr)
            ):
                plain_seconds[name] = sum(seconds(function, whole[[n]], eager) for n in range(count)) / count
        baseline = plain_seconds[name.removesuffix("-lora")]
        own = seconds(ours(name, "resnet50-a1"), images, labels) / count
        row(f"`{name}`", str(count), baseline, f"{baseline / own:.2f}×")

    baseline, own = (seconds(each, *photos(2)) / 2 for each in (purifier(prior=prior), purifier()))
    row("`diffpure`", "2", baseline, f"{baseline / own:.2f}×")


PARTS = {
    each.__name__: each for each in (gradients, surrogates, profile, saliency, diffusion, whole_runs, grid)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(PARTS), help="some of: %(default)s")
    parser.add_argument("--methods", default="trail,scoreadv,diffattack,trail-lora", help="of `diffusion`")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--grid-images", type=int, default=32)
    options = parser.parse_args()
    print(f"{HARDWARE.name}, torch {torch.__version__}")
    for part in options.only.split(","):
        PARTS[part](options)
