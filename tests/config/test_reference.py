"""docs/config.md is generated from the schema by scripts/config_reference.py."""

import dataclasses
import runpy
from pathlib import Path

import pytest

from isoflop.config.compose import compose
from isoflop.config.fields import to_plain

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts" / "config_reference.py"))


def test_the_page_is_current(script):
    assert script["render"]() == PAGE, "docs/config.md is stale. Run scripts/config_reference.py."


def test_every_key_and_shipped_config_has_a_row():
    config = to_plain(compose([]))
    keys = [f"{name}.{key}" for name, value in config.items() if isinstance(value, dict) for key in value]
    keys += [name for name, value in config.items() if not isinstance(value, dict)]
    options = [file.stem for file in ROOT.glob("conf/*/*.yaml")]
    assert [name for name in keys + options if f"\n| `{name}` |" not in PAGE] == []


def test_a_row_tells_the_schemas_default_from_the_demos_value():
    assert "| `model.seq_len` | count | `512`; demo: `64` |" in PAGE
    assert "| `model.head_dim` | count | `64` |" in PAGE


@dataclasses.dataclass
class HalfDocumented:
    bare: int
    documented: int
    """This field has a docstring."""
    last: int


def test_a_field_without_a_docstring_is_refused(script):
    with pytest.raises(SystemExit, match=r"HalfDocumented: bare, last$"):
        script["docstrings"](HalfDocumented)
