"""Quantisation-aware training. The observers' ranges and scales are buffers, and are compared too."""

import pytest
from torch import nn
from torch.ao import quantization

from ortmodule import ORTModule
from parity import assert_parity, heavy_nodes, randn, train_step


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
@pytest.mark.parametrize(("backend", "version"), [("x86", 1), ("qnnpack", 1), ("x86", 0)])
@pytest.mark.sweep
def test_fake_quantised_layers_run_in_graphs(wrap, backend, version):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig(backend, version)
    quantization.fuse_modules_qat(model, ["1", "2", "3"], inplace=True)
    quantization.prepare_qat(model, inplace=True)

    def run(net):
        for step in range(4):
            if step == 3:
                net.apply(quantization.disable_observer)
            y = train_step(net, randn(4, 2, 4, 4))
            assert bool(heavy_nodes(y)) != isinstance(net, ORTModule)
            yield y

    assert_parity(wrap, model, run)
