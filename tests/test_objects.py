"""Functions, modules and arrays in place of names."""

import numpy as np
import pytest
import torch
from conftest import photo
from torch import nn

import harness
from harness import HarnessError

LABELS = np.arange(12) % 3
DATA = np.stack([photo(label, n) for n, label in enumerate(LABELS)]), LABELS


def brightest(order=(2, 1, 0)):
    head = nn.Linear(3, 3, bias=False)
    head.weight.data = 100 * torch.eye(3)[list(order)]
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def test_a_function_attacks_modules_on_arrays():
    def my_fgsm(batch, surrogate, *, epsilon: float = 8 / 255):
        images = batch.images.clone().requires_grad_()
        return (
            batch.images
            + epsilon * torch.autograd.grad(surrogate.loss(images, batch).sum(), images)[0].sign()
        )

    module = brightest().train()
    table = harness.run(my_fgsm, [module, brightest()], dataset=DATA, set={"my_fgsm.epsilon": [0.01, 0.04]})
    assert table["victim"].tolist() == ["sequential", "sequential-2"] * 2
    assert (table["flipped"].tolist(), set(table["surrogate"])) == ([0, 0, 12, 12], {"sequential"})
    assert (module.training, module[2].weight.requires_grad) == (True, True)


def test_a_module_is_known_by_its_weights_and_a_function_is_always_asked_again():
    order = [2, 1, 0]

    def served(images):
        return images.mean((2, 3)).numpy()[:, order]

    def correct():
        victims = {"module": brightest(order), "served": served}
        return harness.run("fgsm", victims, dataset=DATA, allow_low_accuracy=True)["clean_correct"].tolist()

    assert correct() == [12, 12]
    order.reverse()
    assert correct() == [4, 4]
    stored = harness.run("fgsm", {"module": brightest()}, dataset=DATA, dry_run=True)
    assert stored["predictions_stored"].tolist() == [12]


@pytest.mark.parametrize(("versions", "correct"), [((None, None), 4), (("a", "a"), 12), (("a", "b"), 4)])
def test_a_model_that_cannot_be_hashed_is_reused_only_under_a_version(
    run, plugin, tmp_path, versions, correct
):
    mine = plugin("""
import json, pathlib
def ask(images):
    return images.mean((2, 3)).numpy()[:, json.loads(pathlib.Path("order").read_text())]
harness.victim("served")(lambda: harness.Classifier(ask, size=32))
""")
    for order, version in zip(("[2, 1, 0]", "[0, 1, 2]"), versions, strict=True):
        (tmp_path / "order").write_text(order)
        named = {"served.version": version} if version else {}
        table = run("noise", "served", plugin=[mine], set=named, allow_low_accuracy=True)
    assert table["clean_correct"].tolist() == [correct]


def test_a_gradient_attack_on_a_model_without_gradients_is_refused_before_any_work():
    with pytest.raises(HarnessError, match=r"pgd needs gradients, but .* gives only scores"):
        harness.run("pgd", lambda images: images.detach().mean((2, 3)).flip(1).numpy(), dataset=DATA)


@pytest.mark.parametrize(("taken", "given"), [(1, 1), (3, 3)])
def test_an_attack_gets_one_channel_only_if_data_and_model_have_one(taken, given):
    seen, images = set(), np.random.default_rng(0).integers(256, size=(6, 12, 20), dtype=np.uint8)
    module = nn.Sequential(nn.Conv2d(taken, 2, (12, 20)), nn.Flatten())

    def looking(batch, surrogate):
        seen.add(batch.images.shape[1:])
        return batch.images

    def alone(batch):
        return looking(batch, None)

    options = {"dataset": (images, np.arange(6) % 2), "defenses": "none,jpeg", "allow_low_accuracy": True}
    harness.run([looking, alone], module, **options)
    assert seen == {(given, 12, 20)}


def test_six_images_that_are_all_wrong_stop_the_run():
    with pytest.raises(HarnessError, match="0 of 6 clean images"):
        harness.run("fgsm", brightest((0, 2, 1)), dataset=DATA, limit=6)


def test_check_takes_what_a_notebook_holds():
    def careless(batch, *, epsilon: float = 0.1):
        return batch.images + epsilon

    @harness.defense("my-identity")
    def identity(images, rng):
        return images

    assert "outside [0, 1]" in harness.check(careless)[0].problem
    for sound in (identity, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000))):
        assert {each.problem for each in harness.check(sound)} == {None}
