"""The manual's commands run as they are written, with toys under the real models' and datasets' names."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import test_deployed
import test_describing
import timm
import torch
from conftest import TOYS, photo
from safetensors.torch import save_file
from test_describing import last_words as last_words
from test_docs import PAGES, commands_on, words

import harness
from harness import registry
from harness.registry import components

served, chat = test_deployed.server, test_describing.server

# The tutorial and the papers' configs have tests of their own, and so have the commands that need more.
OWN_TESTS = {"tutorial.md", "papers.md", "clusters.md"}
NEEDS_MORE = re.compile(r"harness leaderboard|robustbench:|--config")
STAND_INS = """
import toys
for name in ("resnet18", "resnet50", "resnet50-a1", "mobilenet-v2", "vit-b16", "old", "new"):
    harness.victim(name, groups=["cnn"], large=name != "resnet18")(toys.conv)
for name in ("smolvlm-256m", "clip-b32"):
    harness.victim(name, describes=True, large=True)(lambda: Namer(torch.nn.Identity(), size=None))
"""
SHORTER = {
    "--limit 100 --victim": "--limit 20 --victim",
    "fit nrp-resg": "fit nrp-resg --set nrp-resg.steps=2 --set nrp-resg.crop=8 "
    "--set nrp-resg.features=test_resnet --set nrp-resg.feature_weights=best.ckpt.safetensors",
    "nips17 --limit 100": "nips17 --limit 3",
    "--within": "--set trail.adaptation_steps=1 --set scoreadv.cycles=1 --set bsr.copies=2 --within",
    "--offset 100": "--offset 21",
    "--queries 2000": "--queries 20",
    "--defenses none,jpeg,rp": "--defenses none,jpeg,rp --queries 20 --eot 2 --limit 1",
    "onnx:net.onnx --dataset": "onnx:net.onnx --queries 20 --dataset",
    "--fail-under 45%": "--fail-under 0% --allow-low-accuracy --limit 1 --set timm:resnet18.size=32",
    "timm:resnet18": "timm:test_resnet",
    '"a red bus"': "red",
}


def commands(page):
    return [line for line in commands_on(page) if not NEEDS_MORE.search(line)]


def colours(count):
    return lambda: [(photo(number % 3, number), number % 3) for number in range(count)]


@pytest.fixture
def toy_world(plugin, tiny_ddpm, photos, monkeypatch):
    table = components._table
    for (kind, name), each in list(table.items()):
        if kind == "victim" and not each.member:
            del table[kind, name]
    prior = table["prior", "ddpm-cifar10-32"]
    table["prior", prior.name] = replace(prior, defaults={"weights": str(tiny_ddpm)})
    for name, count in (("sample", 3), ("cifar10", 3), ("nips17", 24)):
        del table["dataset", name]
        harness.dataset(name)(colours(count))
    Path("toys.py").write_text(re.sub(r"@harness.*\n", "", TOYS.read_text()))
    registry.load_plugins([plugin(test_describing.NAMER + STAND_INS, "my_models.py")])
    shutil.copytree(photos, "photos")
    Path("their-images").mkdir()
    for number in range(24):
        photo(0).save(f"their-images/{number}.png")
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save({"state_dict": state}, "best.ckpt")
    save_file(state, "best.ckpt.safetensors")
    test_deployed.write_onnx(["n", 3, "h", "w"])
    monkeypatch.setenv("MY_KEY", "a-key")


@pytest.mark.parametrize(
    "page",
    [each for each in PAGES if each.name not in OWN_TESTS and commands(each)],
    ids=lambda page: page.name,
)
def test_a_pages_commands_run_in_order(page, toy_world, cli, served, chat):
    addresses = {
        "http://localhost:8000": served.url,
        "https://models.example.com": served.url,
        "http://127.0.0.1:11434/v1": chat.settings["openai:m"]["url"],
    }
    if not commands(page)[0].startswith(("harness run", "harness audit", "harness import")):
        harness.run("fgsm,pgd", "resnet18,vit-b16", surrogate="resnet18")
    for command in commands(page):
        for written, used in (SHORTER | addresses).items():
            command = command.replace(written, used)
        finished = cli(*words(command))
        assert finished.status == 0, (command, finished.err)
