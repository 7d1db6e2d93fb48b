"""Write docs/api.md from the docstrings of the public names."""

import importlib
import re

import griffe
from griffe2md import ConfigDict, render_object_docs

from scripts._paths import ROOT

PAGE = ROOT / "docs" / "api.md"
_KERNELS = [
    "",
    ".grammar",
    ".graphs",
    ".integrations.transformers",
    ".parallel",
    ".runtime",
    *(f".compat.{e}" for e in ("sgl_kernel", "sglang", "vllm", "xgrammar")),
]
MODULES = ["workbench", *(f"serving_kernels{name}" for name in _KERNELS)]
_HEADING = "# API reference\n\nGenerated from the docstrings by `python -m scripts.write_api`."
_STYLE: ConfigDict = {"heading_level": 3, "members_order": "source", "summary": False, "show_bases": False}
_STYLE |= {"show_root_full_path": False, "show_root_members_full_path": False, "show_object_full_path": False}
_STYLE |= {"line_length": 10_000}  # or long signatures would be wrapped by whichever formatter is installed


def public_objects() -> dict[str, list[griffe.Alias | griffe.Object]]:
    """Those in each module's `__all__`, or else the functions that it defines."""
    loader = griffe.GriffeLoader(search_paths=[ROOT, ROOT / "kernels"])
    for package in ("workbench", "serving_kernels"):
        loader.load(package)
    found = {}
    for path in MODULES:
        module = loader.modules_collection[path]
        own = [name for name, member in module.members.items() if not member.is_alias and member.is_function]
        names = getattr(importlib.import_module(path), "__all__", [name for name in own if name[0] != "_"])
        found[path] = [module[name] for name in names if not module[name].is_module]
    return found


def _entry(public: griffe.Alias | griffe.Object) -> str:
    """Fields are left to the signature, and the docstrings' `name: text` lines become a list."""
    shown = [name for name, member in public.all_members.items() if member.docstring and name[0] != "_"]
    text = render_object_docs(public, _STYLE | {"members": shown or False})
    parts = re.split(r"(?s)(```.*?```)", text)
    parts[::2] = [re.sub(r"(?m)^([a-z_]+(?:, [a-z_]+)*): ", r"- `\1`: ", prose) for prose in parts[::2]]
    return "".join(parts).strip()


def page() -> str:
    sections = [[f"## `{path}`", *map(_entry, objects)] for path, objects in public_objects().items()]
    return "\n\n".join([_HEADING, *(block for section in sections for block in section)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
