"""A rule for import-linter that its own contracts cannot state: a name with a leading underscore is not for import."""

import ast
import re
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from importlinter import Contract, ContractCheck, output

_FOLDERS = [Path("workbench"), Path("kernels/serving_kernels")]
_PRIVATE_TORCH = re.compile(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]\w*|\.(_version|_base)\b")


def violations(path: Path, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(text := path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            is_from = isinstance(node, ast.ImportFrom)
            source = resolve_name("." * node.level + (node.module or ""), package) if is_from else ""  # type: ignore[union-attr]
            for target in (f"{source}.{alias.name}".lstrip(".") for alias in node.names):
                owner, *private = re.split(r"\._(?!_)", target)
                is_own = owner == package and len(private) == 1
                if private and not is_own and owner.startswith(("workbench", "serving_kernels")):
                    yield f"{path}:{node.lineno} imports {target}, which is private"
    if path.name != "torch_private.py" and (use := _PRIVATE_TORCH.search(text)):
        yield f"{path} uses {use[0]}, but torch's private API belongs in runtime/torch_private.py"


class Privacy(Contract):
    def check(self, graph: Any, verbose: bool, **kwargs: Any) -> ContractCheck:
        found = [
            violation
            for folder in _FOLDERS
            for path in sorted(folder.rglob("*.py"))
            for violation in violations(path, ".".join(path.parent.relative_to(folder.parent).parts))
        ]
        return ContractCheck(kept=not found, metadata={"violations": found})

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error("\n".join(check.metadata["violations"]))
