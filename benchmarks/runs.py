"""The parts of the speed table that time whole runs, with their loading, storing and judging."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peers
from contest import DEVICE, HARDWARE, SIZES, heading, photos, plain, race, row, seconds
from harness.attacks.gradient import basic
from PIL import Image

import harness
from harness import registry
from harness.engine import stages
from harness.pixels import to_bytes

HARNESS = [sys.executable, "-P", "-m", "harness"]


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


def process(*command, log=subprocess.PIPE):
    run = partial(subprocess.run, list(map(str, command)), check=True, stdout=subprocess.PIPE, stderr=log)
    return seconds(run)


def stage_shares(log, total):
    """From a run's own lines, such as "Judging with resnet18: 32 images in 0.4 s"."""
    spent = Counter()
    for label, taken in re.findall(r"^(.*): \d+ images in ([\d.]+) s$", log, re.MULTILINE):
        spent[label.split()[0].replace("Checking", "Judging")] += float(taken)
    return ", ".join(f"{name} {each / total:.0%}" for name, each in spent.most_common())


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
        "image metrics": (stages, "distances"),
    }
    with contextlib.ExitStack() as patches:
        for name, (owner, attribute) in places.items():
            patches.enter_context(patch.object(owner, attribute, clocked(name, getattr(owner, attribute))))
        yield spent


def grid(options):
    attacks, victims = "fgsm,pgd,mi-fgsm,di-fgsm", ["resnet50-a1", "resnet18", "mobilenet-v2", "vit-b16"]
    checkpoints = ",".join(registry.find("victim", each).defaults["weights"] for each in victims)
    heading("4 attacks × 4 victims × 3 defenses", "The peer's script, s", "Ours, s", "Ratio", "Our stages")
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
            with (folder / ".log").open("w") as log:
                own = process(*HARNESS, "run", *flags, log=log)
            shares = stage_shares((folder / ".log").read_text(), own)
            theirs = process(
                sys.executable, peers.__file__, folder, count, SIZES[-1], DEVICE, attacks, checkpoints
            )
        row(f"{count} images", theirs, own, f"{theirs / own:.2f}×", shares)
