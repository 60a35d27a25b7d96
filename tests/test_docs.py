import re
import sys
from unittest import mock

import pytest
from helpers import ROOT, write_image_directory, write_table

import tensortree as tt
from tensortree.experiment.config import components
from tensortree.experiment.config.annotations import get_parameters
from tensortree.experiment.config.config import SECTIONS, load_config

PAGES = {
    file: file.read_text(encoding="utf-8") for file in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```(python|yaml)", PAGES[page])], ids=lambda page: page.stem
)
@pytest.mark.slow
def test_documentation_examples_run(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "shop.csv")
    write_image_directory(tmp_path / "pets")
    (tmp_path / "book.txt").write_text("It was a dark night. " * 50)
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock(spec=["init", "log"]))
    namespace = {}
    for language, code in re.findall(r"```(python|yaml)\n(.*?)```", PAGES[page], re.DOTALL):
        if file := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / file[1]).write_text(code)
        elif language == "python":
            exec(code, namespace)
        else:
            (tmp_path / "example.yaml").write_text(code)
            assert tt.run("example.yaml")["validation"]["accuracy"] > 0.8
    if "wandb" in namespace:
        assert "validation/loss" in namespace["wandb"].log.call_args.args[0]


def test_manual_documents_every_config_type_and_key():
    documented_names = set(
        re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", "\n".join(PAGES.values()))))
    )
    expected_names = {
        key
        for section in load_config(ROOT / "configs/digits.yaml").to_json().values()
        if isinstance(section, dict)
        for key in section
    }
    expected_names |= set(SECTIONS)
    for registry in (
        components.DATA_SOURCES,
        components.MODELS,
        components.LAYERS,
        components.OPTIMIZERS,
        components.SCHEDULES,
    ):
        for factory in registry.factories:
            expected_names |= {factory.__name__, *get_parameters(factory)}
    assert sorted(expected_names - documented_names) == []
