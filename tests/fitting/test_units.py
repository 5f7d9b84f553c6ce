"""What a table's own ways of counting compute, parameters and loss become in a fit."""

import json

import numpy as np
import pytest

from isoflop.errors import UserError
from isoflop.fitting.fit import fit, fit_document
from isoflop.fitting.fit_file import from_document


@pytest.mark.parametrize("name", ["budget", "flops"])
def test_a_budget_that_counts_attention_shows_the_runs_own_tokens(sweep, truth, name):
    def over_6nd(params):
        return 1 + (3e8 / params) ** 0.3

    table = sweep()
    stated, tokens = 6 * table.params * table.tokens, table.tokens / over_6nd(table.params)
    document = fit_document(table.assign(**{name: stated}, tokens=tokens, loss=truth(table.params, tokens)))
    assert [one["budget"] for one in document["profiles"]] == pytest.approx([1e18, 1e19, 1e20, 1e21])
    for one in document["profiles"]:
        assert one["tokens"] == pytest.approx(one["budget"] / 6 / one["params"] / over_6nd(one["params"]), rel=0.005)
    largest = (6 * table.params * tokens).max()
    assert document["forecast"]["optima"][0]["flops"] == pytest.approx(largest)
    assert document["forecast"]["span"]["flops"][1] == pytest.approx(largest)


@pytest.mark.parametrize("power", [1 / 3, 2 / 3])
def test_large_embeddings_are_not_experts(sweep, power):
    table = sweep()
    law = fit(table.assign(params_total=table.params + 3e8 * (table.params / 1e8) ** power))
    assert law.span.expansion == (1, 1) and law.form == fit(table).form


def test_a_total_that_grows_with_the_active_count_is_experts(sweep):
    table = sweep()
    assert fit(table.assign(params_total=6 * table.params + 2e7)).span.expansion[0] > 6


@pytest.mark.parametrize(
    ("name", "unit", "perplexity"),
    [("loss", "nats per token", np.exp(3)), ("loss_bits", "bits per token", 8), ("val_bpb", "bits per byte", None)],
)
def test_a_law_knows_its_unit(sweep, name, unit, perplexity):
    law = fit(sweep().rename(columns={"loss": name}))
    assert law.document["loss_unit"] == law.loss_unit == unit
    assert law.perplexity(3) == perplexity


def test_a_fit_that_does_not_state_its_unit_is_known_by_its_column(sweep):
    document = fit_document(sweep().rename(columns={"loss": "val_bpb"}))
    del document["loss_unit"], document["reading"]
    assert (from_document(document).law.loss_unit, from_document(document).reading) == ("bits per byte", None)


def test_a_base_in_another_unit_is_refused(sweep):
    with pytest.raises(UserError, match="nats per token, and these losses are in bits per byte"):
        fit(sweep().rename(columns={"loss": "val_bpb"}).assign(unique_tokens=1e9), base="muennighoff")


def test_the_reading_and_the_unit_reach_the_terminal_and_the_report(cli, sweep, tmp_path):
    sweep().set_axis(["N", "D", "val_bpb"], axis=1).to_csv(tmp_path / "runs.csv", index=False)
    reading = "Read runs.csv as params = 'N', tokens = 'D', loss = 'val_bpb' (bits per byte). Derived: flops = 6ND.\n"
    done = cli("fit", tmp_path / "runs.csv", "--json", "--out", tmp_path)
    assert (done.err, json.loads(done.out)["loss_unit"]) == (reading, "bits per byte")
    assert "Losses are in bits per byte." in cli("fit", tmp_path / "runs.csv").out
    assert cli("report", tmp_path).err == reading
    assert "Loss (bits per byte)" in (tmp_path / "report.html").read_text()
