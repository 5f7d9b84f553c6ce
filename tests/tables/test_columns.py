"""Tables whose names or units mislead. Each is read right, or refused with flags that read it right."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from isoflop.errors import UserError
from isoflop.tables.read import read_table

N = np.repeat([2e7, 8e7, 3e8, 1.2e9], 3)
D = N * np.tile([5, 20, 80], 4)
C = 6 * N * D
LOSS = 1.8 + 480 / N**0.35 + 2100 / D**0.37
WIDTH, DEPTH = np.repeat([512, 1024, 2048, 4096], 3), np.repeat([4, 6, 8, 12], 3)
RIGHT = np.column_stack([N, D, LOSS])


def table(**columns):
    return pd.DataFrame(columns)


def refusal(frame, **options):
    with pytest.raises(UserError) as refused:
        read_table(frame, **options)
    return str(refused.value)


def suggested(message):
    """The --column flags of a message that name a column."""
    flags = [shlex.split(typed)[0].partition("=") for typed in re.findall(r"--column ('[^']+'|\w+=\w+)", message)]
    return {what: name for what, _, name in reversed(flags) if name != "NAME"}


@pytest.mark.parametrize(
    "frame",
    [
        table(L=DEPTH, params=N, tokens=D, val_bpb=LOSS),
        table(L=2048, params=N, tokens=D, c4_bpb=LOSS),
        table(d=WIDTH, L=DEPTH, total_params=N, realized_tokens=D, final_val_loss=LOSS),
        table(d=WIDTH, params=N, flops=C, loss=LOSS),
        table(n=DEPTH, total_params=N, tokens=D, loss=LOSS),
        table(size="small", C=WIDTH, compute="H100", num_scaling_params=N, D=D, L=LOSS),
        table(data="c4", num_params=N, token_num=D, tokens_per_step=2**20, warmup_tokens=D / 10, loss=LOSS),
        table(flops_budget=1.4 * C, num_scaling_params=N, tokens_trained=D, val_loss=LOSS),
        table(params=N, flops=C, steps=D / 2**20, loss=LOSS),
        table(params=N, tokens=D, loss=LOSS, loss_name="ce"),
        table(params=N, tokens=D, flops=6 * N * 1024, iso_flop=C, loss=LOSS),
        table(params=N, effective_params=3 * N, tokens=D, loss=LOSS),
        table(params=N, params_embedding=N / 4, tokens=D, loss=LOSS),
    ],
    ids=lambda frame: ",".join(frame),
)
def test_a_name_counts_only_when_its_values_fit(values, frame):
    assert values(read_table(frame)) == pytest.approx(RIGHT)


def test_a_depth_is_no_loss_even_where_there_is_no_other():
    assert "needs a loss" in refusal(table(L=DEPTH, params=N, tokens=D))


@pytest.mark.parametrize("name", ["Effective Params", "N_act", "Active", "params_per_token"])
def test_the_active_count_under_other_names(name):
    frame = read_table(table(Params=8 * N, tokens=D, loss=LOSS, **{name: N})).frame
    assert (frame["params"].tolist(), frame["params_total"].tolist()) == (N.tolist(), (8 * N).tolist())


@pytest.mark.parametrize(
    ("frame", "name"),
    [
        (table(budget=1.4 * C, weights=N, tokens=D, loss=LOSS), "weights"),
        (table(budget=1.3 * C, scale=N / 1e6, tokens=D, loss=LOSS), "scale"),
        (table(flops=2 * C, params_transformer=N, tokens=D, loss=LOSS), "params_transformer"),
        (table(flops=1.4 * C, params=N, seen=[f"{tokens / 1e9}B" for tokens in D], loss=LOSS), "seen"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nothing_is_derived_while_an_unread_column_could_be_it(values, frame, name):
    message = refusal(frame)
    assert repr(name) in message
    assert values(read_table(frame, suggested(message))) == pytest.approx(RIGHT)
    (what,) = suggested(message)
    assert f"Derived: {what} = " in read_table(frame, {what: ""}).reading


@pytest.mark.parametrize(
    ("frame", "columns"),
    [
        (table(params=8 * N, params_used=N, tokens=D, loss=LOSS), {"params_active": "params_used"}),
        (table(params=8 * N, routed=N, tokens=D, flops=C, loss=LOSS), {"params_active": "routed"}),
        (table(params=N, dataset_size=1e12, realized_tokens=D, loss=LOSS), {"tokens": "realized_tokens"}),
    ],
)
def test_a_rival_count_is_named(values, frame, columns):
    ((what, name),) = columns.items()
    assert f"--column {what}={name}" in refusal(frame)
    assert values(read_table(frame, columns)) == pytest.approx(RIGHT)


@given(st.sampled_from([1, 1e6, 1e9]), st.sampled_from([1e6, 1e9, 1e12]), st.booleans())
def test_the_suggested_factors_are_the_right_ones(of_params, of_tokens, with_flops):
    frame = table(params=N / of_params, tokens=D / of_tokens, loss=LOSS, **({"flops": C} if with_flops else {}))
    read = read_table(frame, suggested(refusal(frame))).frame
    assert (read["tokens"] / read["params"]).to_numpy() == pytest.approx(D / N)
    assert read["params"].to_numpy() == pytest.approx(N)


def test_a_factor_that_starves_every_run_is_refused():
    frame = table(params=N / 1e6, tokens=D / 1e9, loss=LOSS)
    assert "tokens=tokens*1e9" in refusal(frame, columns={"params": "params*1e6", "tokens": "tokens*1e6"})


@pytest.mark.parametrize("what", ["flops", "budget"])
@pytest.mark.parametrize("unit", [1e15, 1e18, 8.64e19])
def test_every_stated_compute_is_checked_against_6nd(what, unit):
    frame = table(params=N, tokens=D, loss=LOSS, **{what: C / unit})
    assert read_table(frame, suggested(refusal(frame))).frame[what].to_numpy() == pytest.approx(C)
    assert read_table(frame, {what: ""}).frame["flops"].to_numpy() == pytest.approx(C)
    assert "budget" not in read_table(frame, {what: ""}).frame


def test_a_compute_that_is_not_in_proportion_gets_no_factor():
    for flops in (6 * N, np.full(len(N), np.median(C))):
        message = refusal(table(params=N, tokens=D, flops=flops, loss=LOSS))
        assert "--column flops=." in message and not suggested(message)


def test_a_row_that_contradicts_its_compute_is_left_out():
    tokens = np.where(np.arange(len(D)) == 4, 10 * D, D)
    (gone,) = read_table(table(params=N, tokens=tokens, budget=C, loss=LOSS)).dropped
    assert gone.row == 5 and "6 × params × tokens" in gone.reason


def test_a_compute_that_counts_large_embeddings_loses_no_row():
    assert not read_table(table(params=N, tokens=D, flops=C * (1 + (2e8 / N) ** 1.3), loss=LOSS)).dropped


def test_a_gap_is_filled_only_from_a_compute_that_is_6nd():
    tokens = np.where(np.arange(len(D)) == 4, np.nan, D)
    filled = read_table(table(params=N, tokens=tokens, flops=C, loss=LOSS))
    assert filled.frame["tokens"].to_numpy() == pytest.approx(D)
    assert filled.reading.endswith("Derived: tokens = flops / (6 × params) in 1 row.")
    assert [gone.row for gone in read_table(table(params=N, tokens=tokens, flops=1.5 * C, loss=LOSS)).dropped] == [5]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        *(("status", "finished", bad) for bad in ("error", "OOM", "NODE_FAIL", "not finished", "")),
        ("State", "Done.", "evicted"),
        ("status", "", "lost"),
        ("run_status", "COMPLETED", "error"),
        ("outcome", "success", "error"),
        ("finished", True, False),
        ("is_crashed", 0, 1),
        ("exit_code", 0, 137),
    ],
)
def test_only_a_status_that_means_finished_is_kept(name, good, bad):
    read = read_table(table(params=N, tokens=D, loss=LOSS, **{name: [good] * 9 + [bad] * 3}))
    assert read.frame["loss"].tolist() == LOSS[:9].tolist()
    assert [(gone.row, "not finished" in gone.reason) for gone in read.dropped] == [(10, True), (11, True), (12, True)]


def test_an_unknown_word_for_finished_has_a_remedy():
    frame = table(params=N, tokens=D, loss=LOSS, status=["fertig"] * 11 + ["abgestürzt"])
    assert "--column status=" in refusal(frame)
    assert len(read_table(frame, {"status": ""}, {"status": "fertig"}).frame) == 11


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        *((name, "nats per token") for name in ("loss", "val_loss (nats)", "loss_8_bits")),
        *((name, "bits per byte") for name in ("val_bpb", "eval/bpb", "Bits per byte", "val_loss_bpb", "valBPB")),
        *((name, "bits per token") for name in ("loss (bits)", "bits_per_token")),
        ("test_bpc", "bits per character"),
        ("loss (nats/byte)", "nats per byte"),
    ],
)
def test_the_unit_of_the_loss(name, unit):
    assert read_table(table(params=N, tokens=D, **{name: LOSS})).loss_unit == unit


def test_a_flag_gives_the_unit_of_a_plain_loss():
    assert read_table(table(params=N, tokens=D, loss=LOSS), {"bits_per_byte": "loss"}).loss_unit == "bits per byte"


def test_the_reading_names_each_column_its_unit_and_what_was_derived(read):
    assert read("Size (M),C,val_bpb,learning_rate\n100,1.2e18,0.9,0.001\n").reading == (
        "Read runs.csv as params = 'Size (M)' × 1e6, flops = 'C', loss = 'val_bpb' (bits per byte), "
        "lr = 'learning_rate'. Derived: tokens = flops / (6 × params)."
    )


@pytest.mark.parametrize(
    ("value", "rows"), [("c4-s", [1]), ("c4-s,pile-s", [1, 3]), ("C4-*", [1, 2]), ("*-s", [1, 3]), ("a,b", [4])]
)
def test_filters_take_lists_and_patterns(value, rows):
    frame = table(params=N[:4], tokens=D[:4], loss=LOSS[:4], name=["c4-s", "c4-m", "pile-s", "a,b"])
    assert read_table(frame, where={"name": value}).frame.index.tolist() == rows
