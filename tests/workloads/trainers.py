"""One small regression, trained by each of several libraries inside the runtime's block.

Each function takes the manager, a folder, and `midway`, which every rank calls once while the
others go on. It returns those weights that its rank knows, by their names in `make_model`.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

STEPS, ROWS, WIDTH, RATE = 3, 12, 6, 0.1  # Twelve rows split evenly over two ranks and over three.


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)))


def make_data():
    return torch.randn(2, ROWS, WIDTH, generator=torch.Generator().manual_seed(1))


def descend(model, x, y, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(steps):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()


def in_one_process():
    """The answer. Each step sees all rows, so a library's order of them does not matter."""
    descend(model := make_model(), *make_data(), STEPS)
    return model.state_dict()


def hugging_face(manager, folder, midway):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Regression(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = make_model()

        def forward(self, x, labels):
            return {"loss": mse_loss(self.layers(x), labels)}

    class Midway(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == STEPS - 1:
                midway()

    arguments = TrainingArguments(
        output_dir=folder,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=ROWS // manager.world_size,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=1,
        report_to="none",
        disable_tqdm=True,
    )
    assert (arguments.process_index, arguments.world_size) == (manager.rank, manager.world_size)
    rows = [{"x": x, "labels": y} for x, y in zip(*make_data(), strict=True)]
    model = Regression()
    Trainer(model, arguments, train_dataset=rows, callbacks=[Midway()]).train()
    return model.layers.state_dict()


def lightning(manager, folder, midway):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Regression(LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = make_model()

        def training_step(self, batch):
            if self.global_step == STEPS - 1:
                midway()
            loss = mse_loss(self.layers(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=RATE)

    trainer = Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=manager.local_world_size,
        num_nodes=manager.num_nodes,
        # Its own choice, but looking for it would start an MPI daemon where mpi4py is installed.
        plugins=None if manager.launcher == "slurm" else [LightningEnvironment()],
        max_epochs=STEPS,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Regression()
    trainer.fit(model, DataLoader(TensorDataset(*make_data()), ROWS // manager.world_size))
    assert (trainer.global_rank, trainer.world_size) == (manager.rank, manager.world_size)
    return model.layers.state_dict()


def pipelining(manager, folder, midway):
    """One layer on each of three ranks."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, last = manager.rank, manager.world_size - 1
    layer, (x, y) = make_model()[rank], make_data()
    stage = PipelineStage(layer, rank, manager.world_size, manager.device)
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=mse_loss)
    optimizer = torch.optim.SGD(layer.parameters(), lr=RATE)
    for step in range(STEPS):
        if step == STEPS - 1:
            midway()
        optimizer.zero_grad()
        inputs = [x] if rank == 0 else []
        schedule.step(*inputs, target=y if rank == last else None)
        optimizer.step()
    return layer.state_dict(prefix=f"{rank}.")


def async_save(manager, folder, midway, steps_meanwhile=1):
    """Save a sharded model in the background, train on, and return what was saved."""
    import torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            midway()
            return super().write_data(plan, planner)

    model = manager.wrap_fsdp(make_model(), blocks=[nn.Linear])
    x, y = map(manager.shard, make_data())
    descend(model, x, y, STEPS)
    # The save's collectives run in a thread, so they must not share a group with training.
    group = dist.new_group(backend="gloo")
    saving = dcp.async_save(model.state_dict(), storage_writer=Writer(folder), process_group=group)
    descend(model, x, y, steps_meanwhile)
    saving.result()
    manager.barrier()
    weights = make_model().state_dict()
    dcp.load(weights, checkpoint_id=folder, no_dist=True)
    return weights


def awaited_async_save(manager, folder, midway):
    """The same, but only the save's thread is in a collective when `midway` comes."""
    return async_save(manager, folder, midway, steps_meanwhile=0)
