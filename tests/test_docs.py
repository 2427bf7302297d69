"""The manual's examples run, and its tables are whole."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
import torchvision
import typer.main
from conftest import HERE, TOYS, photo

import harness
from harness import registry
from harness.cli import app
from harness.papers.published import published_tables
from harness.planning import request

ROOT = HERE.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, *pages):
    return [
        code
        for page in pages or PAGES
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]


PLUGINS = [code for code in blocks("python") if re.search(r"@harness.(attack|defense|victim)", code)]
SCRIPTS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(blocks("python", page))
    if code not in PLUGINS and page.name != "tutorial.md"
]


def commands_on(*pages):
    lines = [line for code in blocks("sh", *pages) for line in code.replace("\\\n", "").splitlines()]
    return [line for line in lines if line.startswith("harness ")]


@pytest.fixture
def my_net():
    torch.save(torchvision.models.resnet18(num_classes=2).state_dict(), "my-net.pt")


@pytest.mark.parametrize("code", PLUGINS, ids=lambda code: re.search(r'\("(my-[\w-]+)', code)[1])
def test_each_example_plugin_keeps_the_contract(code, my_net):
    Path("example.py").write_text(code)
    name = re.search(r'@harness\.\w+\("([\w-]+)', code)[1]
    assert {finding.problem for finding in harness.check(name, plugin="example.py")} == {None}


def words(command):
    return shlex.split(command.partition(" > ")[0], comments=True)[1:]


def test_each_example_command_parses():
    commands = typer.main.get_command(app).commands
    parsed = [commands[name].make_context(name, rest) for name, *rest in map(words, commands_on())]
    assert len(parsed) > 20


def test_each_example_config_is_read():
    for code in blocks("toml"):
        Path("grid.toml").write_text(code)
        assert request.read_requests(Path("grid.toml"), {})


@pytest.mark.parametrize("code", SCRIPTS)
def test_each_python_example_runs(code, photos, monkeypatch):
    """With a toy for each name that the reader is to bring."""
    registry.load_plugins([TOYS])
    of, toy = request.Request.of, registry.find("victim", "linear").function
    usual = {"dataset": photos, "surrogate": "conv"}
    monkeypatch.setattr(
        request.Request, "of", lambda given: of(given if given.get("audit") else usual | given)
    )
    labels = torch.arange(6) % 3
    images = torch.stack(
        [torchvision.transforms.functional.to_tensor(photo(each)) for each in labels.tolist()]
    )
    torch.save({"state_dict": toy().module.state_dict()}, "last.ckpt")
    Path("photos").symlink_to(photos)
    harness.run("pgd", "conv")
    given = {"harness": harness, "MyNet": lambda: toy().module, "images": images, "labels": labels}
    given |= dict.fromkeys(("net", "module"), toy().module)
    exec(code.replace("resnet18", "conv"), given)
    assert not harness.report()["failed"].any()


def test_the_tutorial_runs(cli, photos, tiny_ddpm, my_net, monkeypatch):
    """As written, but on the toy world: there the tests' victims stand for all of ImageNet's."""
    tutorial, of = ROOT / "docs" / "tutorial.md", request.Request.of

    def on_toys(options):
        own = {
            "plugin": ["toys.py", *request._listed(options.get("plugin", []))],
            "size": 32,
            "device": "cpu",
        }
        if "trail" in str(options["attack"]):
            own["set"] = {f"{each}.prior": [tiny_ddpm] for each in ("trail", "scoreadv", "diffpure")}
        return of({"dataset": photos, "surrogate": "conv", **options, **own})

    def toys(text):
        return text.replace("mobilenet-v2", "other").replace("resnet18", "conv")

    Path("toys.py").write_text(TOYS.read_text() + 'harness.victim("other")(conv)')
    monkeypatch.setattr(request.Request, "of", on_toys)
    attack, notebook, model = blocks("python", tutorial)
    Path("my_attack.py").write_text(attack), Path("my_model.py").write_text(model)
    for label, name in enumerate(("cat", "dog")):
        Path("pets", name).mkdir(parents=True), photo(label).save(f"pets/{name}/a.png")

    *study, own = [line for code in blocks("sh", tutorial) for line in code.splitlines()]
    printed = [cli(*words(toys(line))) for line in study]
    assert [each.status for each in printed] == [0] * len(study)
    assert r"my-crop (smallest=0.4)" in printed[-2].out
    exec(toys(notebook), made := {})
    assert (len(made["cells"]), made["latex"][:13], made["files"][0].exists()) == (4, r"\begin{table}", True)
    assert "my-net" in cli(*words(own)).out


@pytest.mark.parametrize("page", ["catalogue.md", "reference.md"])
def test_the_generated_pages_are_current(page):
    parts = runpy.run_path(str(ROOT / "docs" / "generate.py"))["PAGES"][page]()
    assert (ROOT / "docs" / page).read_text() == "\n\n".join(parts) + "\n", "Run `python docs/generate.py`."


def test_every_component_has_its_verification_stated():
    table = (ROOT / "docs" / "components.md").read_text()
    names = [name for kind in ("attack", "victim", "defense", "prior") for name in registry.everything(kind)]
    assert [name for name in names if f"`{name}`" not in table and f"`{name}NAME`" not in table] == []


def test_everything_in_the_papers_tables_is_a_component():
    entries = [entry for table in published_tables() for entry in table.entries()]
    for field, kind in (
        ("attack", "attack"),
        ("surrogate", "victim"),
        ("victim", "victim"),
        ("defense", "defense"),
    ):
        names = {entry[field].partition(" ")[0] for entry in entries if field in entry}
        assert names - {"clean"} <= registry.everything(kind).keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
