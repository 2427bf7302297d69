"""Gradient attacks against their peers, side by side in one process.

Needs `pip install --no-deps torchattacks torchattack`; the first pins an old `requests`.
Everyone attacks the same photos on the same weights, each at its best batch size, in interleaved rounds.
"""

import argparse
import tempfile
import time
from collections import defaultdict

import foolbox
import timm
import torch
import torchattack
import torchattacks
from torchvision.transforms import Normalize

import harness
from harness import registry
from harness.data.images import from_png
from harness.data.selection import View, select
from harness.models.hardware import Hardware
from harness.pixels import from_bytes
from harness.scheduler.loader import Loader
from harness.scheduler.settings import Configurator

EPSILON, STEPS = 16 / 255, 10


def peers(model, device):
    """For each of our attacks, the peers' versions as functions of images and labels."""
    step, wide = EPSILON / STEPS, 2.5 * EPSILON / STEPS
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=device)
    theirs = {"model": model, "normalize": lambda images: images, "device": device, "eps": EPSILON}

    def boxed(attack):
        return lambda images, labels: attack.run(wrapped, images, labels, epsilon=EPSILON)

    return {
        "fgsm": {
            "torchattacks": torchattacks.FGSM(model, EPSILON),
            "torchattack": torchattack.FGSM(**theirs),
            "Foolbox": boxed(foolbox.attacks.FGSM()),
        },
        "pgd": {
            "torchattacks": torchattacks.PGD(model, EPSILON, wide, STEPS),
            "torchattack": torchattack.PGD(**theirs, steps=STEPS, alpha=wide),
            "Foolbox": boxed(foolbox.attacks.LinfPGD(abs_stepsize=wide, steps=STEPS)),
        },
        "ni-fgsm": {
            "torchattacks": torchattacks.NIFGSM(model, EPSILON, step, STEPS),
            "torchattack": torchattack.NIFGSM(**theirs),
        },
        "di-fgsm": {
            "torchattacks": torchattacks.DIFGSM(model, EPSILON, step, STEPS, decay=1),
            "torchattack": torchattack.DIFGSM(**theirs),
        },
        "ti-fgsm": {
            "torchattacks": torchattacks.TIFGSM(model, EPSILON, step, STEPS, decay=1, diversity_prob=0)
        },
        "mi-fgsm": {
            "torchattacks": torchattacks.MIFGSM(model, EPSILON, step, STEPS),
            "torchattack": torchattack.MIFGSM(**theirs, steps=STEPS),
            "Foolbox": boxed(
                foolbox.attacks.LinfMomentumIterativeFastGradientMethod(abs_stepsize=step, steps=STEPS)
            ),
        },
    }


def ours(name, victim, hardware):
    configurator = Configurator({}, "small")
    (setting,) = configurator.settings(registry.find("attack", name))
    surrogate = Loader(hardware).surrogate(tuple(configurator.settings(registry.find("victim", victim))))

    def attack(images, labels):
        ids = [str(number) for number in range(len(images))]
        batch = harness.Batch(images, labels, None, ids, harness.Rng(ids, hardware.device))
        return setting.component.function(batch, surrogate, **setting.values)

    return attack


def whole_run(name, victim, count):
    """Seconds per image through `harness.run`: planning, loading, storing and judging included."""
    with tempfile.TemporaryDirectory() as workspace:
        started = time.perf_counter()
        harness.run(name, victim, surrogate=victim, limit=count, workspace=workspace)
        return (time.perf_counter() - started) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attacks", default="mi-fgsm")
    parser.add_argument("--victim", default="resnet50-a1", help="one of the timm victims")
    parser.add_argument("--batch-sizes", default="4,8")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    registry.load_plugins()
    hardware, sizes = Hardware.choose(), [int(size) for size in options.batch_sizes.split(",")]
    selection = select("sample", View())
    samples = (selection.samples * max(sizes))[: max(sizes)]
    images = from_bytes([from_png(selection.view.png(sample.path)) for sample in samples], hardware.device)
    labels = torch.tensor([sample.label for sample in samples], device=hardware.device)
    network = timm.create_model(registry.find("victim", options.victim).defaults["model"], pretrained=True)
    normalise = Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    model = torch.nn.Sequential(normalise, network).eval().to(hardware.device)

    print(f"{options.victim} on {hardware.name}, torch {torch.__version__}\n")
    print("| Attack | Library | ms/image | Times the fastest peer | Flipped |\n|---|---|--:|--:|--:|")
    for name in options.attacks.split(","):
        rivals = peers(model, hardware.device)[name]
        precisions = dict.fromkeys(["fp32", hardware.precision])
        contenders = rivals | {
            f"harness, {each}": ours(name, options.victim, Hardware.choose(precision=each))
            for each in precisions
        }
        seconds, flipped = defaultdict(list), {}
        for size in sizes * options.rounds:
            for library, attack in contenders.items():
                started = time.perf_counter()
                made = attack(images[:size].clone(), labels[:size])
                hardware.synchronise()
                seconds[library].append((time.perf_counter() - started) / size)
                with torch.no_grad():
                    flipped[library] = f"{(model(made).argmax(1) != labels[:size]).sum()}/{size}"
        seconds["harness, whole run of 20"] = [whole_run(name, options.victim, 20)]
        fastest = min(min(seconds[library]) for library in rivals)
        for library, times in seconds.items():
            figures = f"{1000 * min(times):.0f} | {fastest / min(times):.2f} | {flipped.get(library, '')}"
            print(f"| `{name}` | {library} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
