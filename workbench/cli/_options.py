"""The options that several commands share, and the ops and cases that they select."""

import ast
import importlib.util
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..builtin_ops import BuiltinOps
from ..declaring import DECLARATION, Impl, Op, load_op_folder, op_folder_of, parameters_of
from ..model_shapes import shape_for

Strings = list[str] | None
OpNames = Annotated[
    Strings,
    typer.Argument(metavar="[OP]...", help="Built in, or written here by `new`. By default, all the built-in ones."),
]
ImplNames = Annotated[Strings, typer.Option("--impl", "-i", help="Only this implementation or peer.")]
Cases = Annotated[Strings, typer.Option("--case", "-c", metavar="NAME=VALUE[,VALUE]", help="Narrow the cases.")]
Models = Annotated[
    Strings, typer.Option("--model", "-m", metavar="NAME|PATH", help="Use the shapes of this preset or config.json.")
]
OpsFile = Annotated[
    Path | None, typer.Option("--file", exists=True, help="Take the ops from this Python file or op's folder.")
]
TensorsFile = Annotated[
    Path | None, typer.Option("--tensors", exists=True, dir_okay=False, help="Recorded calls, or saved arguments.")
]
Configs = Annotated[Strings, typer.Option("--config", metavar="NAME=VALUE", help="Override the incumbent.")]
Cache = Annotated[str | None, typer.Option("--cache", help="cold or warm, in place of the op's own.")]
Chain = Annotated[
    bool | None,
    typer.Option(
        "--chain/--back-to-back", help="The time that counts. By default the chain's, unless --cache is given."
    ),
]
JsonPath = Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Save the results here.")]


def assignments(texts: Strings) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for text in texts or []:
        name, equals, listed = text.partition("=")
        if not (name and equals and listed):
            raise ValueError(f"{text!r} must look like NAME=VALUE, such as tokens=64 or tokens=1,64")
        values.setdefault(name.strip(), []).extend(_literal(item.strip()) for item in listed.split(","))
    return values


def one_config(texts: Strings) -> dict[str, Any]:
    settings = assignments(texts)
    if several := [name for name, values in settings.items() if len(values) > 1]:
        raise ValueError(f"--config gives {several[0]} several values, but this command takes one")
    return {name: values[0] for name, values in settings.items()}


def given(**options: Any) -> dict[str, Any]:
    """Leave out the options that were not given, since an op may have a case parameter of the same name."""
    return {name: value for name, value in options.items() if value is not None}


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text


def selected_ops(names: Strings, file: Path | None) -> list[Op]:
    known = BuiltinOps() if file is None else _ops_in(file)
    for name in names or []:
        if name not in known:
            raise ValueError(f"there is no op {name!r}; there are: {', '.join(known)}")
    return [known[name] for name in names or known]


def _ops_in(file: Path) -> dict[str, Op]:
    if (folder := op_folder_of(file)) is not None:
        return {folder.name: load_op_folder(folder)}
    if file.is_dir():
        raise ValueError(f"{file} has no {DECLARATION}: give a Python file, or a folder from `workbench new`")
    spec = importlib.util.spec_from_file_location(f"workbench_file_{file.stem}", file)
    if spec is None or spec.loader is None:
        raise ValueError(f"{file} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))
    spec.loader.exec_module(module)
    declared = [value.op if isinstance(value, Impl) else value for value in vars(module).values()]
    if not (found := {op.name: op for op in declared if isinstance(op, Op)}):
        raise ValueError(f"{file} declares no op with @wb.op")
    return found


def selections(
    names: Strings, file: Path | None, impls: Strings, cases: Strings, models: Strings = None, configs: bool = False
) -> list[tuple[Op, list[Op | Impl], dict[str, Any]]]:
    """List each op with its targets and keywords. An op that the options do not fit is skipped, unless it was named."""
    wanted, ops, chosen = assignments(cases), selected_ops(names, file), []
    for op in ops:
        parameters = set(parameters_of(op.cases))
        parameters |= {name for impl in op if configs for name in impl.space}
        unused_models = [model for model in models or [] if not shape_for(op, model)]
        if names or (wanted.keys() <= parameters and set(impls or []) <= op.impls.keys() and not unused_models):
            if unused_models:
                raise ValueError(f"--model {unused_models[0]} sets none of the parameters of {op.name}")
            if unknown := wanted.keys() - parameters:
                raise ValueError(f"{op.name} has no {min(unknown)}; it has: {', '.join(sorted(parameters))}")
            if unknown := set(impls or []) - op.impls.keys():
                raise ValueError(f"{op.name} has no implementation {min(unknown)!r}; it has: {', '.join(op.impls)}")
            targets: list[Op | Impl] = [op[name] for name in impls] if impls else [op]
            chosen.append((op, targets, wanted | ({"model": [*wanted.get("model", []), *models]} if models else {})))
    if not chosen:
        needs = [*wanted, *(impls or []), *(["a parameter that --model sets"] if models else [])]
        raise ValueError(f"no op has all of: {', '.join(needs)}")
    return chosen
