"""The manual's code runs, and its tables are true."""

import inspect
import re
import tomllib
from xml.etree import ElementTree

import pytest

import evtrain
import evtrain_plugins
from evtrain import signals
from tests.conftest import on_ranks
from tests.helpers import ROOT, Net, adam, loader, mse

pytestmark = pytest.mark.cpu

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def run_page(page, folder):
    names = {"__name__": "__main__"}
    if page.name == "debugging.md":  # its fragments stand inside a user's script
        guard = evtrain.veto("pre_step", once=5)(lambda event: "gradient spike")
        names |= {
            "model": (model := Net()),
            "optimizer": adam(model),
            "loss": mse,
            "data": loader(),
        }
        names |= {"guard": guard, "Trace": evtrain.Trace, "Trainer": evtrain.Trainer}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for text, name in re.findall(
            r"^```yaml\n(# (\S+)\n.*?)^```", page.read_text(), re.M | re.S
        ):
            (folder / name).write_text(text)
        exec(compile(code_of(page), str(page), "exec"), names)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=[pytest.mark.hub] * ("HuggingFaceTB" in code_of(page))
        )
        for page in PAGES
        if code_of(page)
    ],
)
def test_a_pages_code_runs(page, tmp_path):
    on_ranks(1, run_page, page=page, folder=tmp_path)


def test_every_signal_and_stage_is_listed_in_order_with_its_event():
    rows = re.findall(
        r"^\| `(\S+)` \| `(\w+Event)` \|", (ROOT / "docs/signals.md").read_text(), re.M
    )
    assert rows == [(str(point), point.event.__name__) for point in signals.ALL]


def test_the_picture_shows_every_point_of_a_step_in_order():
    labels = ElementTree.parse(ROOT / "docs/step.svg").iterfind(".//{*}text[@class='point']")
    # on_skip stands beside post_optimizer_step, and to its left.
    drawn = sorted(labels, key=lambda label: (int(label.get("y")), -int(label.get("x"))))
    points = signals.ALL[
        signals.ALL.index(signals.fetch) : signals.ALL.index(signals.post_step) + 1
    ]
    assert [label.text for label in drawn] == [str(point).rstrip("*") for point in points]


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


def test_every_packs_name_is_listed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    table = (
        (ROOT / "docs/packs.md").read_text().partition("| For | Names |")[2].partition("\n\n")[0]
    )
    assert set(re.findall(r"`(\S+)`", table)) == set(project["entry-points"]["evtrain.packs"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_has_a_docstring():
    public = [
        getattr(package, name) for package in (evtrain, evtrain_plugins) for name in package.__all__
    ]
    for kind in (evtrain.Trainer, evtrain.World, evtrain.Pack, evtrain.Layout):
        public += [member for name, member in vars(kind).items() if not name.startswith("_")]
    documented = (inspect.isclass, inspect.isfunction, inspect.ismodule)
    assert [
        each for each in public if any(test(each) for test in documented) and not each.__doc__
    ] == []
