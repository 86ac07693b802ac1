"""Real checkpoints of tiny models, by the framework named in the first argument."""

import os
import sys

import torch

FOLDER = os.path.join(os.environ["MUSTER_OUTPUT"], "ckpt")
LOSSES = [0.9, 0.1, 0.5, 0.6, 0.7, 0.8]  # on validation, after each step: the second is the best


def trainer():
    import transformers

    class Trainer(transformers.Trainer):
        def evaluate(self, *args, **options):
            return {"eval_loss": LOSSES[self.state.global_step - 1]}

    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    settings = transformers.TrainingArguments(
        FOLDER,
        max_steps=len(LOSSES),
        save_steps=1,
        eval_strategy="steps",
        eval_steps=1,
        load_best_model_at_end=True,
        use_cpu=True,
        report_to=[],
    )
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    Trainer(transformers.GPT2LMHeadModel(config), settings, train_dataset=data, eval_dataset=data).train()


def lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(64, 64)

        def training_step(self, batch):
            self.log("ours", LOSSES[self.current_epoch])
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    # The names say nothing of the metric. Only the callback's state, inside each file, does.
    saving = ModelCheckpoint(FOLDER, monitor="ours", save_top_k=-1)
    fitting = lightning.Trainer(max_epochs=len(LOSSES), callbacks=saving, logger=False, accelerator="cpu")
    fitting.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 64)))


def accelerate():
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(os.environ["MUSTER_OUTPUT"], automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=project)
    model = torch.nn.Linear(64, 64)
    accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    for _ in LOSSES:
        accelerator.save_state()


def distributed():
    import torch.distributed.checkpoint as dcp

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    for step in range(1, len(LOSSES) + 1):
        dcp.save({f"part{rank}": torch.full((4096,), step)}, checkpoint_id=f"{FOLDER}/step-{step}")
    if rank == 0:  # as if the last save had been interrupted
        os.remove(f"{FOLDER}/step-{len(LOSSES)}/.metadata")
    torch.distributed.destroy_process_group()


globals()[sys.argv[1]]()
