import ast
import subprocess
import sys
from pathlib import Path

import pytest

import isoflop
from isoflop.cli import VERBS

PACKAGE = Path(isoflop.__file__).parent
STORED = Path(__file__).parent / "study/stored/format-1"
LAYERS = [
    *(
        "errors",
        "counts",
        "text",
        "display",
        "files",
        "laws",
        "config",
        "planning",
        "data",
        "study",
        "tables",
        "fitting",
    ),
    *("comparing", "training", "advice", "launch", "reporting", "tracking", "sweep", "cli", "__main__"),
]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("layer", sorted({path.stem for path in PACKAGE.glob("[a-z]*")} - {"py"}))
def test_imports_point_one_way(layer):
    files = [*PACKAGE.glob(f"{layer}/**/*.py"), *PACKAGE.glob(f"{layer}.py")]
    names = [name.split(".") for file in files for name in imports(file)]
    used = {name[1] for name in names if name[0] == "isoflop" and len(name) > 1}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])
    assert layer == "training" or not [name for name in names if name[0] in ("torch", "accelerate")]


@pytest.mark.parametrize(
    "arguments",
    [
        ["plan", "experiment=h100_1h"],
        ["status", STORED],
        ["fit", STORED, "--out", "fitted", "--json"],
        ["predict", STORED, "--params", "1M", "--tokens", "20M"],
        ["advise", STORED, "--flops", "1e12"],
        ["cost", "--flops", "1e22", "--gpu", "h100"],
        ["compare", STORED, STORED, "--out", "compared"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_light_verbs_import_no_heavy_library(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "isoflop", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0, done.stderr[-500:]
    assert "typer" in imported and not imported & {"torch", "transformers", "datasets", "wandb"}


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_has_an_example_and_a_function(cli, verb):
    assert f"Example: isoflop {verb}" in " ".join(cli(verb, "--help").out.split())
    assert "return" in getattr(isoflop, verb).__annotations__
