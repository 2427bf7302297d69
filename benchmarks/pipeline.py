"""What the engine itself costs. The models are toys, so that nothing else is timed."""

import argparse
import logging
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

import harness
from harness import registry
from harness.data.selection import View, select

ASLEEP = []


def sleep(seconds):
    ASLEEP.append(seconds)
    time.sleep(seconds)


class Sleeping(nn.Module):
    """As if it waited for a device."""

    def __init__(self, seconds=0.0):
        super().__init__()
        self.seconds, self.head = seconds, nn.Linear(3, 3)

    def forward(self, images):
        sleep(self.seconds * len(images))
        return self.head(images[..., 0, 0])


def timed(*arguments, **options):
    with tempfile.TemporaryDirectory() as workspace:
        started, used = time.perf_counter(), time.process_time()
        harness.run(*arguments, workspace=workspace, allow_low_accuracy=True, device="cpu", **options)
        return time.perf_counter() - started, time.process_time() - used


def write_photos(count, side):
    sample = select("sample", View(side))
    photos = [sample.read(each)[0] for each in sample.samples]
    for number in range(count):
        (folder := Path("photos", "abc"[number % 3])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(photos[number % 20], divmod(number // 20, side), (0, 1))).save(
            folder / f"{number}.png"
        )


def busy(count=400):
    """20 ms an image to attack, and 0.5 ms for each of eight judgements: four victims, before and after."""

    def attack(batch):
        sleep(0.02 * len(batch))
        return batch.images.flip(-1)

    write_photos(count, 224)
    victims = [Sleeping(0.0005) for _ in range(4)]
    timed(attack, victims, dataset="photos", limit=8)
    ASLEEP.clear()
    seconds, _ = timed(attack, victims, dataset="photos")
    added = 1000 * (seconds - sum(ASLEEP)) / count
    print(f"Busy {sum(ASLEEP) / seconds:.0%} of the time. The host adds {added:.1f} ms an image.")


def small(count=10_000):
    """One step of a linear model, on 32-pixel images in memory and in files."""
    write_photos(count, 32)
    selection = select("photos", View())
    arrays = np.stack([selection.read(each)[0] for each in selection.samples]), np.arange(count) % 3
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 3))
    for name, data in (("In memory", arrays), ("In files", "photos")):
        timed("fgsm", model, dataset=data, limit=8)
        wall, processor = (1000 * each / count for each in timed("fgsm", model, dataset=data))
        print(f"{name}: {wall:.2f} ms an image, models included, and {processor:.2f} ms of processor time.")


PARTS = {each.__name__: each for each in (busy, small)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    registry.load_plugins()
    logging.getLogger("harness").setLevel(logging.ERROR)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            PARTS[name]()
