"""accelerate, Lightning and timm give eager's losses and weights."""

import copy

import accelerate
import lightning
import pytest
import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from ortmodule import ORTModule, explain
from parity import assert_parity, randn, train_step
from small_models import Mlp


def batches():
    generator = torch.Generator().manual_seed(0)
    return DataLoader([(torch.randn(6, generator=generator), index % 3) for index in range(14)], batch_size=4)


@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-5), ("bf16", 1e-2)])
def test_accelerate(precision, tolerance):
    def fit(model):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), batches())
        losses = []
        for x, y in loader:
            with accelerator.accumulate(model):
                losses.append(F.cross_entropy(model(x), y))
                accelerator.backward(losses[-1])
                optimizer.step()
                optimizer.zero_grad()
        unwrapped = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        accelerate.state.AcceleratorState._reset_state(True)
        return losses, unwrapped.state_dict(), unwrapped(x)

    model = Mlp()
    net = ORTModule(copy.deepcopy(model))
    torch.testing.assert_close(fit(net), fit(model), rtol=tolerance, atol=tolerance)
    assert len(explain(net).graphs) == (2 if precision == "bf16" else 1)


class Classifier(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network
        self.losses = []

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("whole", [True, False])
def test_lightning(tmp_path, whole):
    model = Classifier(Mlp())
    twin = copy.deepcopy(model.network)
    net = ORTModule(Classifier(twin)) if whole else Classifier(ORTModule(twin))
    for own in (model, net):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, **quiet)
        trainer.fit(own, batches())
    # Torch 2.11 breaks at a `hasattr` in `log`. A size might be the cause, so the short batch gets its own graph.
    graphs = 2 if whole and torch.__version__ < "2.12" else 1
    assert net.losses == pytest.approx(model.losses, abs=1e-5) and len(explain(net).graphs) == graphs
    restored = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, network=Mlp())
    torch.testing.assert_close(restored.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit", "test_convnext"])
def test_timm(name):
    model = timm.create_model(name, num_classes=5, drop_path_rate=0.2).double()

    def run(net):
        for _ in range(2):
            yield train_step(net, randn(3, 3, 160, 160).double())

    assert_parity(lambda model: ORTModule(model, eager_rng=True), model, run)
