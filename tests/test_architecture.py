import ast
import re

import pytest

from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.cpu


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def sources(folder):
    return sorted((ROOT / folder).rglob("*.py"))


def test_importing_loads_no_optional_library():
    script = "import sys, evtrain, evtrain_plugins; print(*sys.modules)"
    loaded = set(run_python("-c", script).stdout.split())
    assert "torch" in loaded
    assert not loaded & {"deepspeed", "fairscale", "transformers", "rich", "torch._dynamo"}


def test_the_bus_is_free_of_torch():
    for path in sources("evtrain/bus"):
        for name in imports(path):
            assert not re.match(r"torch|evtrain\.(?!bus|errors)", name), path


def test_the_core_names_no_backend_and_imports_no_pack():
    for path in sources("evtrain"):
        # All of torch's private names live in one module, those of its FSDP too.
        names = "deepspeed|fairscale" + ("" if path.parent.name == "torch_internals" else "|fsdp")
        assert not re.search(names, path.read_text(), re.IGNORECASE), path
        assert not any(name.startswith("evtrain_plugins") for name in imports(path)), path


@pytest.mark.parametrize("path", sources("plugins"), ids=lambda path: path.stem)
def test_a_pack_imports_no_other_pack_and_nothing_private(path):
    own = path.relative_to(ROOT / "plugins/evtrain_plugins").parts[0].removesuffix(".py")
    for name in imports(path):
        if name.startswith("evtrain_plugins") and own != "__init__":
            assert name.split(".")[1] == own
        assert not re.match(r"evtrain\.(.*\.)?_", name)
    assert not re.search(r"\b(trainer|event|world|bus)\._", path.read_text())


def test_packs_import_only_what_the_manual_lists():
    table = (ROOT / "docs/packs.md").read_text().partition("| Module | Holds |")[2]
    listed = set(re.findall(r"^\| `(evtrain[.\w]*)`", table.partition("\n\n")[0], re.M))
    trees = (ast.parse(path.read_text()) for path in sources("plugins"))
    used = {n.module for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)}
    assert {module for module in used if module.split(".")[0] == "evtrain"} <= listed
