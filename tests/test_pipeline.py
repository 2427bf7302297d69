"""The pipeline: what it reads, fetches and says, and what it does with errors."""

import sqlite3
from bdb import BdbQuit
from collections import Counter
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
from conftest import write_photos
from torch.overrides import TorchFunctionMode

from harness import WorkFailed
from harness.api import interim
from harness.engine import grid, sizing, source, worker
from harness.models.hardware import Hardware


def query(statement):
    with closing(sqlite3.connect("harness-results/results.db")) as connection:
        return connection.execute(statement).fetchall()


def test_an_image_is_decoded_once_for_all_victims_and_defenses(run, monkeypatch):
    run("noise", "toys", defenses="none,jpeg,jitter")
    decoded, image = Counter(), source.Source.image
    monkeypatch.setattr(
        source.Source, "image", lambda self, name: decoded.update([name]) or image(self, name)
    )
    assert run("pgd", "toys", defenses="none,jpeg,jitter")["flipped"].sum() > 0
    assert list(decoded.values()) == [1] * 12


def test_victims_that_do_not_fit_together_give_the_same_results(run, monkeypatch):
    columns, options = ["victim", "defense", "clean_correct", "flipped"], {"defenses": "none,jitter+rp"}
    together = run("pgd", "toys", set={"pgd.epsilon": 6 / 255}, workspace="together", **options)
    monkeypatch.setattr(Hardware, "cache_bytes", 0)
    assert run("pgd", "toys", set={"pgd.epsilon": 6 / 255}, **options)[columns].equals(together[columns])


def test_a_slow_victim_is_checked_on_few_images_and_judges_last(run, monkeypatch, capsys):
    monkeypatch.setattr(sizing.Footprint, "is_slow", property(lambda self: self.pixels == 24**2))
    table = run("pgd", "conv,linear", set={"pgd.epsilon": 0.2})
    lines = [
        line.partition(" in ")[0] for line in capsys.readouterr().err.splitlines() if " images in " in line
    ]
    assert lines == [
        "Checking linear: 12 images",
        "Checking conv: 5 images",
        "pgd on linear: 12 images",
        "Judging clean images: 7 images",
        "Judging pgd on linear: 12 images",
    ]
    assert table["flipped"].tolist() == [12, 12]


def test_a_slow_surrogate_takes_one_image_at_a_time_on_a_cpu(run, monkeypatch):
    sizes = []

    def mine(batch, surrogate):
        sizes.append(len(batch))
        return batch.images

    monkeypatch.setattr(sizing, "_SLOW", 0)
    run(mine, limit=3)
    assert sizes == [1, 1, 1]


@pytest.mark.parametrize(("targeted", "verb"), [(False, "flips"), (True, "reaches its target")])
def test_a_long_run_says_its_rates_so_far(run, monkeypatch, capsys, targeted, verb):
    monkeypatch.setattr(interim, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(
        grid.Grid, "_next_pack", property(lambda self: 0, lambda self, _: None), raising=False
    )
    options = {"set": {"pgd.epsilon": 0.4}, "targeted": targeted, "batch_size": 12, "limit": 8}
    run("pgd", "conv", defenses="none,jpeg", **options)
    assert f"So far, pgd from linear {verb} 8/8 on conv, 8/8 on conv under jpeg." in capsys.readouterr().err


class ReadBacks(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in (
            "item",
            "tolist",
            "cpu",
            "__bool__",
            "__int__",
            "__float__",
            "equal",
        )
        return function(*args, **kwargs or {})


def test_a_batch_is_read_back_a_few_times_whatever_its_size(run, monkeypatch):
    counts, perform = {}, worker.Worker.perform

    def counted(self, step, items):
        with ReadBacks() as mode:
            results = perform(self, step, items)
        counts[len(items)] = mode.count  # the last batch, when every model is loaded
        return results

    monkeypatch.setattr(worker.Worker, "perform", counted)
    for size in (2, 6):
        run("mi-fgsm", "toys", batch_size=size, workspace=str(size))
    assert counts[2] == counts[6] <= 6


def test_a_plugins_error_shows_its_own_line_and_is_stored_whole(run, plugin, capsys):
    mine = plugin("@harness.attack('mine')\ndef mine(batch):\n    return {}['momentum']")
    with pytest.raises(WorkFailed, match=r"KeyError: 'momentum' \(mine.py, line 4\)"):
        run("mine", plugin=[mine])
    said = capsys.readouterr().err
    assert (said.count("return {}['momentum']"), "worker.py" in said) == (1, False)
    ((stored,),) = query("SELECT DISTINCT traceback FROM examples WHERE error IS NOT NULL")
    assert "line 4, in mine" in stored


def test_an_attack_that_fails_on_every_batch_says_so(run, plugin, capsys):
    mine = plugin("harness.attack('single')(lambda batch: batch.images + 0 * batch.labels.item())")
    assert run("single", plugin=[mine])["images"].tolist() == [12]
    assert "single failed on a batch but not on its parts" in capsys.readouterr().err


def test_quitting_the_debugger_ends_the_run(run, plugin, cli, toy_options):
    mine = plugin(
        "import bdb\n@harness.attack('mine')\ndef mine(batch):\n    print('in')\n    raise bdb.BdbQuit"
    )
    with pytest.raises(BdbQuit):
        run("mine", plugin=[mine])
    ended = cli("run", "--attack", "mine", "--victims", "linear", "--plugin", mine, *toy_options)
    assert ("debugger" in ended.status, ended.err.splitlines().count("in")) == (True, 1)


def test_notes_and_failures_reach_the_images_that_they_are_about(run, plugin):
    mine = plugin("""
@harness.attack("mine")
def mine(batch):
    part = batch[[row for row, name in enumerate(batch.ids) if "red" in name]]
    part.note("red")
    part.fail("no luck", torch.tensor([name.endswith("1") for name in part.ids]))
    return batch.images
""")
    with pytest.raises(WorkFailed, match=r"no luck \(red/red1"):
        run("mine", plugin=[mine])
    assert query("SELECT notes FROM examples WHERE notes IS NOT NULL") == [('["red"]',)] * 3


def test_a_secret_in_an_address_is_neither_stored_nor_shown(cli, plugin, toy_options, tmp_path):
    (served := tmp_path / "served").mkdir()
    torch.save({"weight": 100 * torch.eye(3).flip(0)}, served / "head.pt")
    mine = plugin("""
from pathlib import Path
from typing import Annotated
@harness.victim("mine")
def mine(*, weights: Annotated[Path, harness.Weights()]):
    head = torch.nn.Linear(3, 3, bias=False)
    head.load_state_dict(torch.load(weights))
    return harness.Classifier(torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), head))
""")
    quiet = type("Quiet", (SimpleHTTPRequestHandler,), {"log_message": lambda *given: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(quiet, directory=served)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        weights = f"mine.weights=http://127.0.0.1:{server.server_port}/head.pt?X-Amz-Signature=HUSH"
        ran = cli(
            "run", "--attack", "fgsm", "--victims", "mine", "--plugin", mine, "--set", weights, *toy_options
        )
        server.shutdown()
    assert ran.status == 0
    assert "HUSH" not in ran.out + ran.err + cli("report", "--format", "json").out
    assert b"HUSH" not in Path("harness-results/results.db").read_bytes()


def test_a_batch_size_is_searched_for_once_and_kept(run, plugin, tmp_path, monkeypatch, capsys):
    mine = plugin("harness.attack('mine')(lambda batch, surrogate: print(len(batch)) or batch.images)")
    monkeypatch.setattr(sizing, "_MOST_IMAGES", 8)
    monkeypatch.setattr(sizing, "_FEWEST_BATCHES_TO_SEARCH", 2)
    for found, limit in ((16, 16), (4, 48)):
        monkeypatch.setattr(sizing, "_fastest", lambda *given, found=found: found)
        run("mine", plugin=[mine], dataset=write_photos(tmp_path / str(found) / "own", 16), limit=limit)
    assert capsys.readouterr().out.split() == ["16"] * 3


def test_a_slow_attack_gets_batches_that_end_within_minutes(run, plugin, tiny_ddpm, monkeypatch, capsys):
    mine = plugin("""
@harness.attack("slow")
def slow(batch, *, prior: harness.Prior):
    print(len(batch))
    return batch.images
""")
    monkeypatch.setattr("harness.storage.store.Store.slowest", lambda self, method: 40.0)
    run("slow", plugin=[mine], set={"slow.prior": str(tiny_ddpm)})
    assert capsys.readouterr().out.split() == ["1", "4", "4", "3"]


def test_download_only_fetches_and_runs_nothing(run, tiny_ddpm):
    listed = run("trail", set={"trail.prior": str(tiny_ddpm)}, download_only=True)
    assert (listed["path"].tolist(), Path("harness-results").exists()) == ([str(tiny_ddpm)], False)
