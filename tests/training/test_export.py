import resource
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import isoflop
from isoflop.data.batches import held_out


@pytest.mark.parametrize("model", ["qwen3", "llama", "moe"])
def test_exported_weights_give_the_recorded_loss_in_plain_transformers(cpu, bench, cli, tmp_path, model):
    trained = bench(cpu, f"model={model}")
    trained.train()
    assert cli("export", trained.study.path, "--out", tmp_path / "model").code == 0
    loaded, tokenizer = (auto.from_pretrained(tmp_path / "model") for auto in (AutoModelForCausalLM, AutoTokenizer))
    held = held_out(trained.study.manifest, Path(trained.config.cache_dir), "stdlib", seq_len=64)
    logits = loaded(torch.from_numpy(held.windows[:, :-1]).long()).logits
    loss = F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(held.targets).long().flatten())
    assert loss.item() == pytest.approx(min(trained.losses().values()), rel=1e-5)
    assert tokenizer("déf f():")["input_ids"] == list("déf f():".encode())
    assert tokenizer.eos_token_id == loaded.config.eos_token_id == 256
    assert "not an empty folder" in cli("export", trained.study.path, "--out", tmp_path / "model").err
    assert "runs.csv" in cli("export", trained.study.path, "--out", tmp_path / "other", "--run", "zz").err


def test_a_disk_that_fills_leaves_no_half_folder(cpu, bench, cli, tmp_path):
    """A limit on the size of a file stands in for the disk: the config is cut short, or the weights are."""
    trained = bench(cpu)
    trained.train()
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (100, 5000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard))
        try:
            done = cli("export", trained.study.path, "--out", tmp_path / "models/one")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
        assert done.code == 2 and "Cannot write to" in done.err and "File too large" in done.err
        assert not (tmp_path / "models").exists()
    exported = isoflop.export(trained.study.path, tmp_path / "models/one")
    assert (exported.path / "config.json").exists()
    assert repr(exported) == f"<ExportedModel: run {exported.run.id} ({exported.run.name}) in {exported.path}>"
