import math

import pytest

from isoflop.errors import UserError
from isoflop.tables.read import read_table

STUDY = """\
run,job,role,status,budget,params,tokens,flops,loss,bits_per_byte,loss_val,loss_code,seed,steps,batch_size,lr,\
params_total,params_non_embedding,experts,unique_tokens,tokens_per_second,flops_per_second,mfu,mfu_6nd,seconds,device
12e345678901,007,sweep,done,1e10,10000,166000,9.96e9,2.5,3.6,2.4,2.6,0,100,1660,0.01,13000,7000,1,166000,1,1,.1,.1,2,cpu
b,007,sweep,diverged,2e10,10000,332000,1.992e10,,,,,0,200,1660,0.01,13000,7000,1,332000,,,,,,cpu
c,008,sweep,queued,2e10,20000,166000,1.992e10,,,,,0,100,1660,0.01,24000,16000,1,166000,,,,,,
"""


def test_a_studys_own_table_needs_no_flags(read):
    table = read(STUDY)
    assert table.frame["run"].tolist() == ["12e345678901", "b"]
    assert table.frame.loc[2, ["job", "params", "params_total", "loss", "loss_val"]].tolist() == [
        *("007", 10000, 13000, 2.5, 2.4)
    ]
    assert math.isnan(table.frame["loss"][3])
    assert [(row.row, row.reason) for row in table.dropped] == [(4, "not finished: its status is 'queued'")]
    assert not table.notes
    assert read(STUDY, columns={"loss": "loss_code"}).frame["loss"][2] == 2.6


@pytest.mark.parametrize(
    "content",
    [
        "N,C,loss\n1e8,1.2e18,3\n",
        "num_tokens,Compute Budget,loss\n2e9,1.2e18,3\n",
        "n_params,Training FLOPs (EFLOPs),loss\n1e8,1.2,3\n",
        "params,tokens,flops,loss\n1e8,,1.2e18,3\n",
        "params,n,d,total_tokens,final_loss\n1e8,12,768,2e9,3\n",
        "totalParams,tokensSeen,valLoss,aux_loss\n1e8,2e9,3,0.01\n",
        "params,tokens,val_bpb\n1e8,2e9,3\n",
    ],
)
def test_any_two_of_n_d_and_c_under_their_usual_names(read, content):
    assert read(content).frame.loc[2, ["params", "tokens", "flops", "loss"]].tolist() == [1e8, 2e9, 1.2e18, 3]


def test_params_is_the_active_count_of_a_mixture(read):
    table = read("params,active_params,flops,loss\n8e8,1e8,1.2e18,3\n")
    assert table.frame.loc[2, ["params", "params_total", "tokens"]].tolist() == [1e8, 8e8, 2e9]
    assert table.columns["params"] == "active_params"


def test_every_row_is_kept_or_listed(read):
    rows = ["a,1e8,2e9,3", "b,1e8,2e9,nan", "c,1e8,2e9,inf", "d,1e8,2e9,", "e,big,2e9,3", "f,1e8,0,3", "g,1e8,2e9,-1"]
    table = read("\n".join(["name,N,D,loss", *rows, "h,1e8,,3", "Average,1e8,2e9,3", "From our cluster"]))
    assert table.frame["run"].tolist() == ["a", "b", "c"]
    assert {row.row: row.reason for row in table.dropped} == {
        5: "no value for loss",
        6: "N is not a number: 'big'",
        7: "D is not a positive, finite number: '0'",
        8: "loss is not above 0: '-1'",
        9: "no usable value for D",
        10: "not a run, but the table's 'Average'",
        11: "no usable value for N",
    }


@pytest.mark.parametrize(
    ("content", "cause", "columns"),
    [
        ("N,D,train_loss,val_loss\n1e8,2e9,2.9,3\n", "could be the loss", {"loss": "Val Loss"}),
        ("N,D,loss,eval/loss\n1e8,2e9,2.9,3\n", "could be the loss", {"loss": "eval/loss"}),
        ("N,D,loss,loss\n1e8,2e9,2.9,3\n", "could be the loss", {"loss": "loss #2"}),
        ("total_params,params_no_embed,D,loss\n1e8,7e7,2e9,3\n", "could be the params", {"params": "total_params"}),
        ("N,D,loss\n100,2e9,3\n", "'N' looks like millions", {"params": "N*1e6"}),
        ("N,D,loss\n1e8,2000,3\n", "'D' looks like millions", {"tokens": "D*1M"}),
        ("N,C,loss\n1e8,1.2,3\n", "'C' looks like PF-days", {"flops": "C*1e18"}),
        ("N,D,flops,loss\n1e8,2e9,4e14,3\n", "times 6 × params × tokens", {"flops": ""}),
        (f"N,D,val_ppl\n1e8,2e9,{math.exp(3)}\n", "perplexity, not loss", {"perplexity": "val_ppl"}),
        (f"N,D,loss\n1e8,2e9,{math.exp(3)}\n", "looks like perplexity", {"perplexity": "loss"}),
        ("Sweep 3\nbig,long,bad\n1e8,2e9,3\n", "'big', 'long'", {"params": "big", "tokens": "long", "loss": "bad"}),
    ],
)
def test_an_ambiguous_table_names_the_cause_and_a_flag_settles_it(read, values, content, cause, columns):
    with pytest.raises(UserError, match=cause) as refusal:
        read(content)
    assert "--column" in str(refusal.value)
    assert values(read(content, columns=columns)) == [pytest.approx([1e8, 2e9, 3])]


@pytest.mark.parametrize(
    ("columns", "cause"), [({"size": "N"}, "not a column that can be set"), ({"params": "M"}, "columns: 'N', 'D'")]
)
def test_a_wrong_column_flag(read, columns, cause):
    with pytest.raises(UserError, match=cause):
        read("N,D,loss\n1e8,2e9,3\n", columns=columns)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("N,D,C,loss\n1e8,2e9,1.8e18,3\n", "1.50 times 6ND"),
        ("N,D,epochs,loss\n1e8,2e9,4,3\n", "repeated data"),
        ("N,D,train_loss\n1e8,2e9,3\n", "training loss"),
    ],
)
def test_notes(read, content, note):
    assert note in " ".join(read(content).notes)


def test_filters_compare_text_or_numbers(read):
    content = "N,D,loss,data.name,lr\n1e8,2e9,3,c4,0.001\n1e8,2e9,4,pile,0.001\n1e8,2e9,5,c4,0.003\n"
    table = read(content, where={"config.data.name": "C4", "lr": "1e-3"})
    assert table.frame["loss"].tolist() == [3]
    assert [row.row for row in table.dropped] == [3, 4]
    with pytest.raises(UserError, match="holds 'c4', 'pile'"):
        read(content, where={"data.name": "web"})


def test_other_columns_pass_through_as_numbers_where_they_are(read):
    frame = read("N;D;loss;acc_piqa;note\n1e8;2e9;3,5;0,61;first\n2e8;2e9;3,4;64,5%;\n").frame
    assert frame["acc_piqa"].tolist() == [0.61, 0.645]
    assert frame["note"][2] == "first"


def test_questions_keep_their_order_and_a_bad_one_is_an_error(read):
    content = "params,tokens,train_loss,val_loss\n7B,1T,,\n1B,20B,1,2\n"
    assert read(content, need_loss=False).frame["params"].tolist() == [7e9, 1e9]
    with pytest.raises(UserError, match="Row 4: tokens is not a number: 'lots'"):
        read(content + "1B,lots\n", need_loss=False)


def test_every_public_table_reads_whole(tables):
    paths = list(tables.glob("*.csv"))
    assert paths
    for path in paths:
        assert len(read_table(path).frame) == len(path.read_text().splitlines()) - 1


def test_a_table_shows_itself_briefly(read):
    table = read(STUDY)
    assert repr(table) == f"<Table: 2 runs from {table.source}, 1 row dropped>"
    assert "12e345678901" in table._repr_html_()
    assert table.to_frame().equals(table.frame) and table.to_frame() is not table.frame
