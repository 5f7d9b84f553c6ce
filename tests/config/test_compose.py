import pytest
import yaml

from isoflop.config.compose import compose, compose_many, overridden
from isoflop.errors import UserError
from isoflop.files import package_data

OPTIONS = sorted((file.parent.name, file.stem) for file in package_data("conf").glob("*/*.yaml"))


@pytest.mark.parametrize(("group", "option"), OPTIONS)
def test_every_shipped_config_composes(group, option):
    config = compose([f"{group}={option}"])
    if group in ("data", "model", "recipe", "launcher"):
        assert getattr(config, group).name == option
    else:
        assert option in config.name


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("sweep.budgets=[0]", "positive"),
        ("sweep.budgets=[-1e10]", "positive"),
        ("sweep.budgets=[nan]", "finite"),
        ("sweep.budgets=[inf]", "finite"),
        ("sweep.budgets=[]", "sweep.budgets"),
        ("sweep.budgets=[lots]", "not a number"),
        ("sweep.budgets=1e10,2e10", "sweep.budgets=[a,b]"),
        ("sweep.budget=[1e10]", "Did you mean sweep.budgets?"),
        ("budgets=[1e10]", "Did you mean sweep.budgets?"),
        ("+typo=1", "Unknown config key typo"),
        ("+model.widht=1", "Unknown config key model.widht"),
        ("data=nothing", "stdlib"),
        ("sweep.seeds=3", "[0,1,2]"),
        ("sweep.dollars=10", "sweep.price"),
        ("recipe.weight_decay=nan", "recipe.weight_decay"),
        ("recipe.weight_decay=-1", "recipe.weight_decay: input should be greater than or equal to 0"),
        ("recipe.weight_decay={scale:1,param:1}", "recipe.weight_decay.param"),
        ("recipe.optimizer=moun", "adamw, muon or your own"),
        ("recipe.optimizer=nowhere:build", "recipe.optimizer names the module nowhere"),
        ("recipe.precision=fp16", "bf16"),
        ("model.experts=4", "model=moe"),
        ("two words", "key=value"),
    ],
)
def test_bad_input_is_named(override, named):
    with pytest.raises(UserError) as refusal:
        compose([override])
    assert named in str(refusal.value)


def test_counts_may_be_typed_as_people_say_them():
    config = compose(["sweep.budgets=[20B,4e10]", "sweep.unique_tokens=1.5M", "model.seq_len=1e2", "recipe.lr=3e-3"])
    assert config.sweep.budgets == (2e10, 4e10)
    assert (config.sweep.unique_tokens, config.model.seq_len) == ((1_500_000,), 100)
    assert (config.recipe.lr.scale, config.recipe.lr.width, config.recipe.lr.params) == (3e-3, 0, 0)


def test_the_folder_comes_from_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert compose([]).dir == str(tmp_path / "studies/demo")
    assert compose(["model=moe"]).dir == str(tmp_path / "studies/demo-moe")
    assert compose(["name=mine"]).dir == str(tmp_path / "studies/mine")
    assert list(tmp_path.iterdir()) == []


def test_a_users_file_wins_over_a_shipped_one_of_its_name(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/demo.yaml").write_text("# @package _global_\nsweep:\n  budgets: [1e18]\n")
    config = compose([], tmp_path)
    assert (config.sweep.budgets, config.data.name) == ((1e18,), "fineweb_edu")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("# @package _global_\nsweep:\n  budgets: [1e18]\n  sedes: [1]\n", "Did you mean sweep.seeds?"),
        ("# @package _global_\nsweep:\n\tbudgets: [1e18]\n", "line 3"),
        ("sweep:\n  budgets: [1e18]\n", "# @package _global_"),
    ],
)
def test_a_mistake_in_a_users_file_is_named(tmp_path, text, named):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(text)
    with pytest.raises(UserError) as refusal:
        compose(["experiment=mine"], tmp_path)
    assert named in str(refusal.value)


def test_a_multirun_gives_each_study_a_folder(tmp_path):
    configs = compose_many(["model=qwen3,llama", f"dir={tmp_path}", "sweep.seeds=[0,1]"])
    assert [config.dir for config in configs] == [str(tmp_path / "qwen3"), str(tmp_path / "llama")]
    assert [config.model.architecture for config in configs] == ["qwen3", "llama"]
    assert all(config.sweep.seeds == (0, 1) for config in configs)


def test_a_stored_config_takes_overrides():
    config = compose([])
    changed = overridden(config, ["launcher.retries=7", "train.micro_batch=2"])
    assert (changed.launcher.retries, changed.train.micro_batch, changed.recipe) == (7, 2, config.recipe)
    with pytest.raises(UserError, match="Unknown config key"):
        overridden(config, ["train.typo=1"])


def test_cfg_job_prints_the_config(cli):
    assert yaml.safe_load(cli("run", "--cfg", "job", "sweep.seeds=[4]").out)["sweep"]["seeds"] == [4]


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("sweep.max_hours=30m", 0.5),
        ("sweep.hours=2d", 48),
        ("train.checkpoint_minutes=5m", 5),
        ("train.checkpoint_minutes=30s", 0.5),
        ("launcher.hang_minutes=1h", 60),
        ("launcher.max_minutes=4:00:00", 240),
        ("launcher.warning_seconds=2m", 120),
    ],
)
def test_durations_are_read_in_their_keys_unit(override, value):
    section, key = override.partition("=")[0].split(".")
    assert getattr(getattr(compose(["launcher=slurm", override]), section), key) == value


def test_a_group_may_be_chosen_with_a_plus():
    assert compose(["+experiment=h100_1h", "+model=moe"]) == compose(["experiment=h100_1h", "model=moe"])


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        (["hydra.run.dir=out"], "dir="),
        (["hydra.mode=MULTIRUN"], "--multirun"),
        (["+hydra.launcher.partition=gpu"], "launcher=slurm"),
        (["hydra/launcher=submitit_slurm"], "launcher=slurm"),
        (["sweep.gpu=h100"], "trains on the CPU"),
        (["launcher.workers=1,2"], "share one launcher"),
    ],
)
def test_an_override_that_would_have_no_effect_is_refused(overrides, remedy):
    with pytest.raises(UserError, match=remedy):
        compose_many(overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [("sweep:\n  max_hours: 1:30:00", "line 4.*quotes"), ("hydra:\n  run: {dir: out}", "line 3.*dir=")],
)
def test_what_a_file_would_lose_in_silence_is_refused(tmp_path, text, message):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\ndefaults: [demo, _self_]\n{text}\n")
    with pytest.raises(UserError, match=message):
        compose(["experiment=mine"], tmp_path)
