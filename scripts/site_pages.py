"""MkDocs hooks that add the API reference, and the files outside docs/ that the manual links to."""

from importlib import import_module
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
# A pack's methods are mostly its handlers. Only these are for its user to call.
PACK_MEMBERS = {
    "Checkpoint": ["best", "latest"],
    "EarlyStop": ["best"],
    "EMA": ["full_state_dict"],
    "SWA": ["full_state_dict", "finish"],
    "Logger": ["open", "write", "sync", "release", "reopen", "close"],
    "Trace": ["records", "spans", "close"],
    **{name: ["init_context"] for name in ("DeepSpeed", "FSDP", "Precision", "TensorParallel")},
}


def public(module: str) -> list[str]:
    return [f"{module}.{name}" for name in sorted(import_module(module).__all__, key=str.lower)]


def reference(title: str, purpose: str, names: list[str]) -> str:
    entries = [f"::: {name}\n    options: {options_of(name)}" for name in names]
    return "\n\n".join([f"# {title}", purpose, *entries])


def options_of(name: str) -> str:
    package, _, member = name.partition(".")
    if name == "evtrain.Trainer":
        return "{inherited_members: true}"  # the four verbs
    if member in PACK_MEMBERS:
        return f"{{inherited_members: true, members: {PACK_MEMBERS[member]}}}"
    return "{members: false}" if package == "evtrain_plugins" else "{}"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    own_pages = {f"evtrain.{name}" for name in ("Trainer", "concerns", "events", "signals")}
    pages = {
        "index.md": (ROOT / "README.md").read_text(),
        "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text(),
        "api-evtrain.md": reference(
            "API: the trainer",
            "These names are imported from `evtrain`.",
            ["evtrain.Trainer", *(name for name in public("evtrain") if name not in own_pages)],
        ),
        "api-packs.md": reference(
            "API: the packs",
            "These names are imported from `evtrain_plugins`. Give packs to a trainer in `packs=`.",
            public("evtrain_plugins"),
        ),
        "api-events.md": reference(
            "API: events",
            "[Signals and stages](signals.md) says which event each handler gets.",
            ["evtrain.events"],
        ),
        "api-pack-authors.md": reference(
            "API: for authors of packs",
            "These are other modules that [a pack may import](packs.md#what-a-pack-may-import).",
            ["evtrain.concerns", "evtrain.errors", "evtrain.sharding", "evtrain.toolkit"],
        ),
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    for path in (ROOT / "examples").rglob("*"):
        if path.suffix in (".py", ".sbatch", ".toml"):
            name = path.relative_to(ROOT).as_posix()
            files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """The site has docs/ and the repository's root in one folder."""
    for link, in_site in (("../README.md", "index.md"), ("../", ""), ("docs/", "")):
        markdown = markdown.replace(f"]({link}", f"]({in_site}")
    return markdown
