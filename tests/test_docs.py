"""The manual's examples run, and its tables are whole."""

import re

import pytest
import torch
import torchvision
from conftest import HERE

from harness import registry
from harness.contract import check_contract

ROOT = HERE.parent
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
PLUGINS = [
    code
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    if "@harness" in code
]


@pytest.mark.parametrize("code", PLUGINS, ids=lambda code: re.search(r'\("(my-[\w-]+)', code)[1])
def test_each_example_plugin_keeps_the_contract(code, tmp_path):
    torch.save(torchvision.models.resnet18(num_classes=2).state_dict(), "my-net.pt")
    (tmp_path / "example.py").write_text(code)
    registry.load_plugins([tmp_path / "example.py"])
    kind, name = re.search(r'@harness\.(\w+)\("([\w-]+)', code).groups()
    assert {finding.problem for finding in check_contract(registry.find(kind, name))} == {None}


def test_every_component_has_its_verification_stated():
    table = (ROOT / "docs" / "components.md").read_text()
    names = [name for kind in ("attack", "victim", "defense", "prior") for name in registry.everything(kind)]
    assert [name for name in names if f"`{name}`" not in table and f"`{name}NAME`" not in table] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
