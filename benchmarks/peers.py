"""The peers' versions of our attacks, and the script that one of their users would write for a grid.

Needs `pip install --no-deps torchattacks`, which pins an old `requests`.
"""

import csv
import io
import sys
from pathlib import Path

import numpy as np
import timm
import torch
import torchattacks
from PIL import Image
from torchvision.transforms import Normalize

EPSILON = 16 / 255


class _Logits(torch.nn.Module):
    def forward(self, output):
        return output.logits


def plain(checkpoint, device):
    """A checkpoint as its own library gives it, behind its normalisation."""
    if checkpoint.startswith("timm/"):
        network = timm.create_model(checkpoint.removeprefix("timm/"), pretrained=True)
        layers = Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]), network
    else:
        from transformers import AutoModelForImageClassification

        layers = Normalize(0.5, 0.5), AutoModelForImageClassification.from_pretrained(checkpoint), _Logits()
    return torch.nn.Sequential(*layers).eval().to(device)


def from_torchattacks(model, steps):
    step = EPSILON / steps
    return {
        "fgsm": torchattacks.FGSM(model, EPSILON),
        "pgd": torchattacks.PGD(model, EPSILON, 2.5 * step, steps),
        "mi-fgsm": torchattacks.MIFGSM(model, EPSILON, step, steps),
        "ni-fgsm": torchattacks.NIFGSM(model, EPSILON, step, steps),
        "di-fgsm": torchattacks.DIFGSM(model, EPSILON, step, steps, decay=1),
        "ti-fgsm": torchattacks.TIFGSM(model, EPSILON, step, steps, decay=1, diversity_prob=0),
    }


def versions(model, device, steps, copies):
    """By library and by our name, functions of images and labels."""
    import foolbox
    import torchattack

    step, wrapped = EPSILON / steps, foolbox.PyTorchModel(model, bounds=(0, 1), device=device)
    once = {"model": model, "normalize": lambda images: images, "device": device, "eps": EPSILON}
    many = once | {"steps": steps}

    def boxed(attack):
        return lambda images, labels: attack.run(wrapped, images, labels, epsilon=EPSILON)

    automatic = torchattacks.APGD(model, eps=EPSILON, steps=steps)
    return {
        "torchattacks": from_torchattacks(model, steps)
        | {
            # Its own call would leave out images that are wrong already.
            "apgd": lambda images, labels: automatic.attack_single_run(images, labels),
            "si-fgsm": torchattacks.SINIFGSM(model, EPSILON, step, steps, m=copies),
            "vmi-fgsm": torchattacks.VMIFGSM(model, EPSILON, step, steps, N=copies),
        },
        "torchattack": {
            "fgsm": torchattack.FGSM(**once),
            "pgd": torchattack.PGD(**many, alpha=2.5 * step),
            "mi-fgsm": torchattack.MIFGSM(**many),
            "ni-fgsm": torchattack.NIFGSM(**many),
            "di-fgsm": torchattack.DIFGSM(**many),
            "ti-fgsm": torchattack.TIFGSM(**many),
            "si-fgsm": torchattack.SINIFGSM(**many, m=copies),
            "vmi-fgsm": torchattack.VMIFGSM(**many, n=copies),
            "admix": torchattack.Admix(**many, size=1),
            "s2i-fgsm": torchattack.SSA(**many, num_spectrum=copies),
            "bsr": torchattack.BSR(**many, num_scale=copies),
        },
        "Foolbox": {
            "fgsm": boxed(foolbox.attacks.FGSM()),
            "pgd": boxed(foolbox.attacks.LinfPGD(abs_stepsize=2.5 * step, steps=steps)),
            "mi-fgsm": boxed(
                foolbox.attacks.LinfMomentumIterativeFastGradientMethod(abs_stepsize=step, steps=steps)
            ),
        },
    }


def _jpeg(images):
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        Image.fromarray(image).save(file, "JPEG", quality=75)
    return np.stack([Image.open(file) for file in files])


@torch.no_grad()
def grid(folder, count, size, device, attacks, checkpoints):
    """Attack the first model, save the images, and count each model's flips under three defenses."""
    defenses = {"none": lambda x: x, "jpeg": _jpeg, "bit-red": lambda x: np.round(x / 255 * 7) / 7 * 255}
    models = [plain(each, device) for each in checkpoints]
    made, flips = from_torchattacks(models[0], 10), {}
    rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))[:count]

    def tensor(pixels):
        return torch.tensor(pixels, device=device).permute(0, 3, 1, 2).float().round().contiguous() / 255

    def right(pixels, labels):
        seen = {name: tensor(defend(pixels)) for name, defend in defenses.items()}
        return {
            (n, name): model(seen[name]).argmax(1) == labels
            for n, model in enumerate(models)
            for name in seen
        }

    for part in (rows[start : start + size] for start in range(0, count, size)):
        clean = np.stack(
            [Image.open(folder / each["filename"]).resize((224, 224), Image.LANCZOS) for each in part]
        )
        labels = torch.tensor([int(each["label"]) for each in part], device=device)
        before = right(clean, labels)
        for attack in attacks:
            with torch.enable_grad():
                images = made[attack](tensor(clean), labels)
            pixels = (255 * images).round().byte().permute(0, 2, 3, 1).cpu().numpy()
            for each, image in zip(part, pixels, strict=True):
                Image.fromarray(image).save(
                    folder / f"{attack}-{each['filename']}.out", "PNG", compress_level=1
                )
            for cell, after in right(pixels, labels).items():
                flips[attack, cell] = flips.get((attack, cell), 0) + int((before[cell] & ~after).sum())
    print(flips)


if __name__ == "__main__":
    folder, count, size, device, attacks, checkpoints = sys.argv[1:]
    grid(Path(folder), int(count), int(size), device, attacks.split(","), checkpoints.split(","))
