"""Copy the notebooks out of the package, and open JupyterLab on them."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

# Defaults that turn on line numbers, which errors cite. Whatever a user chooses in JupyterLab's settings wins.
_JUPYTER_CONFIG = Path(__file__).parents[1] / "notebook" / "jupyter_config"


def shipped_notebooks() -> Path:
    """The notebooks' folder, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"


def copy_notebooks(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the files that `folder` lacks. Return those, and the files that were kept although they differ."""
    source = shipped_notebooks()
    copied, kept = [], []
    for original in sorted(source.rglob("*")):
        relative = original.relative_to(source)
        if not original.is_file() or any(part.startswith((".", "__")) for part in relative.parts):
            continue
        if relative.parts[0] == "my_ops":  # a reader's own work in a checkout
            continue
        target = folder / relative
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, target)
            copied.append(relative)
        elif not target.is_file() or target.read_bytes() != original.read_bytes():
            kept.append(relative)
    return copied, kept


def lab_command(folder: Path, extra: Sequence[str]) -> list[str]:
    """The command to start JupyterLab, on loopback by default. Jupyter makes a token and prints it in the address."""
    first = min(path.name for path in shipped_notebooks().glob("*.ipynb"))
    config_path = os.pathsep.join(filter(None, [os.environ.get("JUPYTER_CONFIG_PATH"), str(_JUPYTER_CONFIG)]))
    command = ["/usr/bin/env", f"JUPYTER_CONFIG_PATH={config_path}", sys.executable, "-m", "jupyterlab"]
    command += [f"--ServerApp.root_dir={folder.resolve()}", f"--LabApp.default_url=/lab/tree/{first}"]
    if not any(option.startswith(("--ip", "--ServerApp.ip")) for option in extra):
        command.append("--ip=127.0.0.1")
    if os.geteuid() == 0:  # usual in a container
        command.append("--allow-root")
    return [*command, *extra]
