"""`harness audit` on the toy world, where a class leads by 12 levels: 5 leave every image, and 7 none."""

import itertools
import shlex
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from conftest import HOSTILE, TOYS, write_photos
from harness.victims import robustbench
from scipy.stats import binomtest
from test_deployed import server as server

import harness
from harness import HarnessError, WorkFailed
from harness.analysis.audits import mcnemar
from harness.engine.worker import Worker


@pytest.fixture
def audited(photos):
    def audited(victims="linear", epsilon="5/255,7/255", plugin=(), **options):
        return harness.audit(victims, photos, epsilon=epsilon, plugin=[TOYS, *plugin], **options)

    return audited


@pytest.fixture
def command(cli, photos):
    return lambda *more: cli("audit", "linear", "--plugin", TOYS, "--dataset", photos, *more)


def brightest(images):
    return 100 * images.mean((2, 3)).flip(1)


def test_a_curve_has_the_known_answers_and_attacks_no_image_twice(audited):
    table = audited(epsilon=[9 / 255, np.float32(5 / 255), "7/255"])
    assert table["epsilon"].tolist() == [5 / 255, 7 / 255, 9 / 255]
    assert (
        table[["images", "clean_correct", "robust"]].to_numpy().tolist() == [[12, 12, 12]] + [[12, 12, 0]] * 2
    )
    assert table["ci_high"][1] == pytest.approx(binomtest(0, 12).proportion_ci(method="wilson").high)
    assert (table["gradients_per_image"] > 0).tolist() == [True, True, False]
    assert table["warnings"].tolist() == [[]] * 3
    assert (table["attacks"][0], table["access"][0]) == (["race"], "gradients")
    # Two channels of 32×32 must move 6 levels each, which is an L2 length of 1.06.
    assert audited(norm="l2", epsilon=[0.9, 1.3])["robust"].tolist() == [12, 0]


def test_an_image_must_stand_every_attack(audited, plugin):
    source = plugin(
        "@harness.attack('reds')\ndef reds(batch, surrogate, *, epsilon: float):\n"
        "    change = torch.tensor([-epsilon, epsilon, 0]).view(3, 1, 1)\n"
        "    return batch.images + change * (batch.labels == 2).view(-1, 1, 1, 1)"
    )
    assert audited(epsilon=7 / 255, attack="reds,noise", plugin=[source])["robust"].tolist() == [8]


def test_the_exit_status_follows_the_bar_and_the_stored_command_repeats_it(command, cli):
    assert command("--epsilon", "5/255", "--fail-under", "1").status == 0
    finished = command("--epsilon", "5/255,7/255", "--fail-under", "50%", "--format", "json", "--limit", 6)
    assert finished.status == 3
    assert "keeps 0.0% at L∞ 7/255, below 50.0%" in finished.err
    again = cli(*shlex.split(finished.err.splitlines()[0])[1:], "--format", "json")
    assert [row | {"run": 0} for row in again.json] == [row | {"run": 0} for row in finished.json]
    for form in ("table", "csv", "markdown", "latex"):
        assert "race" in command("--epsilon", "5/255", "--format", form).out


@pytest.mark.parametrize("value", ["[0.5,0.25]", '"a, b"', "64", "4/255", "1,2"])
def test_the_stored_command_gives_each_setting_back_as_it_was_typed(command, plugin, value):
    source = plugin(
        "@harness.attack('mine')\n"
        "def mine(batch, *, epsilon: float = 0.1, value: float | tuple[float, float] | str = 0):\n"
        "    return batch.images"
    )
    finished = command(
        "--epsilon", "5/255", "--attack", "mine", "--plugin", source, "--set", f"mine.value={value}"
    )
    assert shlex.split(finished.err.splitlines()[0])[-2:] == ["--set", f"mine.value={value}"]


@pytest.mark.parametrize("batches", [3, 5, 6])
def test_an_interrupted_audit_claims_nothing_and_resumes(audited, monkeypatch, batches):
    perform, done = Worker.perform, itertools.count()

    def interrupted(self, step, items):
        if step.first and next(done) == batches:
            raise KeyboardInterrupt
        return perform(self, step, items)

    options = {"epsilon": "5/255,7/255,9/255", "attack": "pgd", "batch_size": 3}
    monkeypatch.setattr(Worker, "perform", interrupted)
    with pytest.raises(KeyboardInterrupt):
        audited(**options)
    assert not harness.report(table="audits").query("epsilon > 6 / 255")["robust"].any()
    assert audited(**options)["robust"].tolist() == [12, 0, 0]


def test_an_audit_with_failed_images_never_passes(audited):
    def crashes(batch, surrogate, *, epsilon: float = 0.1):
        assert 0 not in batch.labels
        return batch.images

    with pytest.raises(WorkFailed) as failure:
        audited(epsilon=5 / 255, attack=crashes, fail_under=0)
    (row,) = failure.value.results.to_dict("records")
    assert (failure.value.exit_status, row["robust"], row["failed"]) == (1, 8, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 0.001}, "nearest budget that means something is 1/255"),
        ({"epsilon": "-1"}, "1/255"),
        ({"epsilon": 8}, "Did you mean 8/255"),
        ({"epsilon": 128, "norm": "l2"}, "further apart than 55.4"),
        ({"epsilon": "nan"}, "takes a number"),
        ({"epsilon": []}, "at least one"),
        ({"norm": "l1"}, "Unknown norm"),
        ({"fail_under": 50}, "Did you mean 0.5"),
        ({"attack": "sae"}, "unlike sae"),
        ({"attack": "fgsm", "norm": "l2"}, "unlike fgsm"),
        ({"attack": "foolbox:L2PGD"}, "unlike foolbox:L2PGD"),
        ({"attack": "pgd", "queries": 100}, "unlike pgd"),
        ({"set": {"race.epsilon": 0.1}}, "from --epsilon"),
        ({"targeted": True}, "Unknown option"),
    ],
)
def test_what_means_nothing_is_refused(audited, options, message):
    with pytest.raises(HarnessError, match=message):
        audited(**options)


def test_defenses_are_attacked_through_and_what_was_found_is_said(audited, plugin):
    source = plugin(
        "@harness.defense('timid')\ndef timid(images, rng, victim):\n"
        "    scores = victim(images)\n    top = scores.topk(2).values\n"
        "    return harness.Decision(scores, abstained=top[:, 0] - top[:, 1] < 2)\n"
        "@harness.defense('wary')\ndef wary(images, rng, victim):\n"
        "    scores = victim(images)\n    top = scores.topk(2).values\n"
        "    return harness.Decision(scores, suspicion=2 - top[:, 0] + top[:, 1])"
    )
    options = {"defenses": "bit-red,jitter,timid,wary", "queries": 40, "eot": 3, "limit": 3}
    table = audited(epsilon="5/255,7/255,16/255", plugin=[source], **options)
    robust = table.groupby("defense")["robust"].agg(list)
    said = table.groupby("defense")["warnings"].sum().str.join(" ")
    assert robust["bit-red"][2] == robust["jitter"][2] == 0
    assert (robust["timid"], robust["wary"]) == ([0, 0, 0], [3, 3, 0])
    assert "straight through" in said["bit-red"]
    assert "averaged over 3 draws" in said["jitter"]
    assert "transfer from the undefended model" in said["jitter"]
    assert "abstained" in said["timid"]


@pytest.mark.parametrize(
    ("answer", "access", "attack"),
    [
        (lambda logits: {"scores": logits.tolist()}, "scores", "square"),
        (lambda logits: {"labels": logits.argmax(1).tolist()}, "labels", "hopskipjump"),
    ],
)
def test_a_served_model_is_audited_by_what_it_allows_and_every_query_is_counted(
    audited, server, answer, access, attack
):
    server.answer = answer
    table = audited(server.url, "5/255,12/255", queries=200, limit=3, set={f"{server.url}.rate": 10**6})
    assert table["robust"].tolist() == [3, 0]
    assert (table["access"][0], table["attacks"][0]) == (access, [attack])
    assert f"upper bound: the attacker had only {access}" in table["warnings"][0][-1]
    assert table["queries"].sum() == round(3 * table["queries_per_image"].sum()) == sum(server.batches)


def test_two_checkpoints_get_a_paired_test_and_the_page_keeps_names_as_text(tmp_path):
    def tilted(images):
        return brightest(images) + torch.tensor([3.0, 0, 0])

    photos = write_photos(tmp_path / HOSTILE)
    table = harness.audit({"old": brightest, "new": tilted}, photos, epsilon=5 / 255, html="audit.html")
    assert table["robust"].tolist() == [12, 4]
    assert (table["versus"][1], table["p_value"][1]) == ("old", pytest.approx(2 / 2**8))
    page = (tmp_path / "audit.html").read_text()
    assert "new is 66.7 points below old, a real difference" in page
    assert page.count("data:image/png") == 6 * 3
    assert "<img src=x" not in page
    assert "http" not in page
    assert mcnemar(*np.array([[1, 1, 1, 0, 1], [0, 0, 0, 1, 1]], bool)) == pytest.approx(
        binomtest(1, 4).pvalue
    )


@pytest.mark.skipif(not find_spec("robustbench"), reason="robustbench is not installed")
class TestRobustBench:
    def test_names_find_their_published_figures(self):
        published = robustbench._member("Salman2020Do_R18")["published"]
        assert published == {"norm": "linf", "epsilon": 4 / 255, "clean": 0.5292, "robust": 0.2532}
        assert robustbench._member("Wong2020Fast/cifar10")["published"]["robust"] == 0.4321
        with pytest.raises(HarnessError, match="robustbench:Wong2020Fast/imagenet/Linf"):
            robustbench._member("Wong2020Fast")

    @pytest.mark.skipif(not find_spec("pkg_resources"), reason="robustbench needs setuptools<81")
    def test_a_checkpoint_is_verified_and_set_beside_its_figure(self, tmp_path, monkeypatch):
        monkeypatch.setitem(sys.modules, "autoattack", pytest.importorskip("pyautoattack"))
        from robustbench.model_zoo.cifar10 import linf

        name, file = "robustbench:Wong2020Fast/cifar10", tmp_path / "cifar10" / "Linf" / "Wong2020Fast.pt"
        file.parent.mkdir(parents=True)
        data = torch.randint(256, (20, 3, 32, 32)) / 255, torch.arange(20) % 10

        def audited(**settings):
            options = {
                "attack": "fgsm",
                "allow_low_accuracy": True,
                "set": {name: {"folder": ".", **settings}},
            }
            return harness.audit(name, data, epsilon=8 / 255, **options)

        file.write_text("<html>Quota exceeded</html>")
        with pytest.raises(HarnessError, match="web page"):
            audited()
        torch.save(linf["Wong2020Fast"]["model"]().state_dict(), file)
        with pytest.raises(HarnessError, match="SHA-256"):
            audited(sha256="0" * 64)
        (row,) = audited().to_dict("records")
        assert row["published"] == 0.4321
        assert "not the published 83.3%" in row["warnings"][-1]
