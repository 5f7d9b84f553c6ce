"""Trains one run the usual ways, as a process of its own. `steps.py` and `study.py` start it.

Every way takes the same initial weights, tokens, schedule and optimizer settings as isoflop, with fused AdamW and
the causal attention kernel.

    trainer   transformers.Trainer
    plain     a loop in nanoGPT's manner over the transformers model
    fused     that loop over isoflop's forward pass
    isoflop   isoflop's own step (for `steps.py`)
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from isoflop.config.fields import from_plain, to_plain
from isoflop.planning.hyper import lr_at
from isoflop.planning.runs import Run

UNTIMED_STEPS = 5


@dataclass(frozen=True)
class Trial:
    way: str
    run: Run
    device: str
    micro_batch: int
    compiled: bool = False
    cuda_graph: bool = False
    steps: int | None = None
    """Stop early, and skip the evaluation."""
    study: str | None = None
    cache_dir: str | None = None
    """Without these, the tokens are random."""


def launch(trial: Trial, compile_cache: Path) -> dict:
    """Its `loss`, steady `tokens_per_second`, `warm_seconds` and `peak_memory_bytes`."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": str(compile_cache)}
    # Trainer would spread over every GPU that it sees.
    environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    spec = json.dumps(asdict(trial) | {"run": to_plain(trial.run)})
    done = subprocess.run([sys.executable, __file__, spec], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{trial.way} failed on {trial.run.name}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


class Clock:
    def __init__(self, trial):
        self.trial, self.marks = trial, [time.perf_counter()]
        self.steps = trial.steps or trial.run.steps

    def after(self, step):
        if step in (UNTIMED_STEPS, self.steps):
            if self.trial.device == "cuda":
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())


def batches(trial, steps):
    """Each step's [sequence, token], read many steps at a time."""
    run = trial.run
    sequences = run.sequences
    if trial.study:
        manifest = Study.open(trial.study).manifest
        read = Batches(manifest, Path(trial.cache_dir), seq_len=run.shape.seq_len, seed=run.seed).read
    else:
        random = np.random.default_rng(0)

        def read(_, count):
            return random.integers(run.shape.vocab_size, size=(count, run.shape.seq_len + 1))

    for first in range(0, steps, 32):
        block = torch.from_numpy(read(first * sequences, min(32, steps - first) * sequences))
        yield from (block.pin_memory() if trial.device == "cuda" else block).split(sequences)


def causal_attention(module, query, key, value, attention_mask, scaling=None, **_):
    """Compiled, transformers' own passes a dense mask and so loses the fast kernel."""
    output = F.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scaling, enable_gqa=query.shape != key.shape
    )
    return output.transpose(1, 2).contiguous(), None


def build(trial):
    """The model, and a function from inputs and targets to the summed loss."""
    run = trial.run
    weights = new_model(run).plain_weights()
    bf16 = run.hyper.precision == "bf16"
    if trial.way == "fused":
        model = Decoder(run.shape, weights, bf16).to(trial.device)
        return model, lambda inputs, targets: model(inputs, targets)[0]
    AttentionInterface.register("causal", causal_attention)
    model = load_model(run.shape, weights, attn_implementation="causal").to(trial.device)
    model.config.use_cache = False

    def summed_loss(inputs, targets):
        with torch.autocast(trial.device, torch.bfloat16, enabled=bf16):
            return F.cross_entropy(model(inputs).logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")

    return model, summed_loss


def adamw(model, hyper):
    named = [(weight.ndim > 1 and "embed" not in name, weight) for name, weight in model.named_parameters()]
    groups = [
        {"params": [weight for decays, weight in named if decays == on], "weight_decay": hyper.weight_decay * on}
        for on in (True, False)
    ]
    return torch.optim.AdamW(groups, lr=hyper.lr, betas=(hyper.beta1, hyper.beta2), fused=True)


def plain_loop(trial, model, summed_loss, clock):
    run, optimizer = trial.run, adamw(model, trial.run.hyper)
    summed_loss = torch.compile(summed_loss) if trial.compiled else summed_loss
    for step, tokens in enumerate(batches(trial, clock.steps)):
        for group in optimizer.param_groups:
            group["lr"] = lr_at(run.hyper, run.steps, step)
        for piece in tokens.to(trial.device, non_blocking=True).split(trial.micro_batch):
            (summed_loss(piece[:, :-1], piece[:, 1:].contiguous()) / run.hyper.batch_size).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), run.hyper.grad_clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        clock.after(step + 1)


def trainer_loop(trial, model, clock):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    run, optimizer = trial.run, adamw(model, trial.run.hyper)

    class Pieces(torch.utils.data.IterableDataset):
        def __iter__(self):
            for tokens in batches(trial, clock.steps):
                for piece in tokens.split(trial.micro_batch):
                    targets = piece[:, 1:].contiguous()
                    yield {"input_ids": piece[:, :-1].contiguous(), "labels": targets, "shift_labels": targets}

    class Timing(TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            clock.after(state.global_step)

    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: lr_at(run.hyper, run.steps, step) / run.hyper.lr
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=clock.steps,
            per_device_train_batch_size=1,  # each item is a whole micro-batch
            gradient_accumulation_steps=run.sequences // trial.micro_batch,
            max_grad_norm=run.hyper.grad_clip,
            bf16=run.hyper.precision == "bf16",
            use_cpu=trial.device == "cpu",
            torch_compile=trial.compiled,
            logging_strategy="no",
            logging_nan_inf_filter=False,  # it reads the loss on the host at every step
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            remove_unused_columns=False,
            dataloader_pin_memory=trial.device == "cuda",
            accelerator_config={"dispatch_batches": False, "non_blocking": trial.device == "cuda"},
        )
        Trainer(
            model,
            arguments,
            data_collator=lambda items: items[0],
            train_dataset=Pieces(),
            optimizers=(optimizer, schedule),
            callbacks=[Timing()],
        ).train()


def isoflop_loop(trial, clock):
    path = StepPath(trial.micro_batch, trial.compiled, trial.cuda_graph)
    stepper = new_stepper(Accelerator(cpu=trial.device == "cpu"), trial.run, path)
    tokens = stepper.stage(torch.stack(list(batches(trial, clock.steps))).numpy())
    for steps in (range(UNTIMED_STEPS), range(UNTIMED_STEPS, clock.steps)):
        stepper.enqueue(
            tokens[steps.start : steps.stop], [lr_at(trial.run.hyper, trial.run.steps, step) for step in steps]
        )
        clock.after(steps.stop)


def held_out_loss(trial, summed_loss):
    manifest = Study.open(trial.study).manifest
    held = held_out(manifest, Path(trial.cache_dir), next(iter(manifest.held_out)), seq_len=trial.run.shape.seq_len)
    inputs, targets = (torch.from_numpy(part).long().to(trial.device) for part in (held.windows[:, :-1], held.targets))
    size = max(trial.micro_batch, 2048 // trial.run.shape.seq_len)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        total = sum(summed_loss(*piece).double() for piece in zip(inputs.split(size), targets.split(size), strict=True))
    return (total / (targets != -100).sum()).item()


def train(trial):
    clock, loss = Clock(trial), None
    if trial.way == "isoflop":
        isoflop_loop(trial, clock)
    else:
        model, summed_loss = build(trial)
        if trial.way == "trainer":
            trainer_loop(trial, model, clock)
        else:
            plain_loop(trial, model, summed_loss, clock)
        loss = None if trial.steps else held_out_loss(trial, summed_loss)
    began, warm, ended = clock.marks
    return {
        "loss": loss,
        "tokens_per_second": (clock.steps - UNTIMED_STEPS) * trial.run.hyper.batch_size / (ended - warm),
        "warm_seconds": warm - began,
        "peak_memory_bytes": peak_memory_bytes(torch.device(trial.device)),
    }


if __name__ == "__main__":
    # Here, so that a benchmark that only launches trials does not pay for them.
    import numpy as np
    import torch
    import torch.nn.functional as F
    from accelerate import Accelerator
    from transformers import AttentionInterface

    from isoflop.data.batches import Batches, held_out
    from isoflop.study.folder import Study
    from isoflop.training.decoder import Decoder
    from isoflop.training.device import peak_memory_bytes
    from isoflop.training.model import load_model, new_model
    from isoflop.training.step import StepPath, new_stepper

    spec = json.loads(sys.argv[1])
    print(json.dumps(train(Trial(**spec | {"run": from_plain(Run, spec["run"])}))))
