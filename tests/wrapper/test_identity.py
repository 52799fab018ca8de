"""The wrapper is the module: its class, members, copies and checkpoints."""

import collections
import copy
import gc
import inspect
import io
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from ortmodule import ORTModule, explain
from parity import assert_parity, randn, train_step
from small_models import Mlp, conv_net, three_steps


def test_weights_loaded_between_evaluations(wrap):
    """The user scores several checkpoints with one wrapped model."""
    model = Mlp().eval()
    checkpoints = [Mlp().body.state_dict() for _ in range(3)]

    def run(net):
        x = randn(4, 6)
        for weights in checkpoints:
            net.body.load_state_dict(weights)
            with torch.no_grad():
                output = net(x)
            yield output

    assert_parity(wrap, model, run)


def test_state_dict_is_interchangeable(wrap):
    """The user moves checkpoints between a wrapped and an unwrapped model."""
    pretrained = Mlp().state_dict()

    def run(net):
        train_step(net, randn(4, 6))
        yield dict(net.state_dict()), [name for name, _ in net.named_parameters()]
        Mlp().load_state_dict(net.state_dict())
        net.load_state_dict(pretrained)
        yield train_step(net, randn(4, 6))

    assert_parity(wrap, Mlp(), run)


def test_pickled_after_training(wrap):
    """The user pickles the whole model after a step and resumes from the pickle."""

    def run(net):
        yield train_step(net, randn(4, 6))
        restored = pickle.loads(pickle.dumps(net))
        for _ in range(2):
            yield train_step(restored, randn(4, 6)), list(restored.parameters())

    assert_parity(wrap, Mlp(), run)


def test_deleted_model_frees_its_weights(wrap):
    """The user deletes a trained model to make room for the next one in a sweep."""
    net = wrap(Mlp())
    for _ in range(2):
        train_step(net, torch.randn(4, 6))
    storages = [StorageWeakRef(p.untyped_storage()) for p in net.parameters()]
    assert storages and not any(storage.expired() for storage in storages)
    del net
    gc.collect()
    assert all(storage.expired() for storage in storages)


def test_class_signature_and_members():
    model = Mlp()
    net = ORTModule(model)
    assert isinstance(net, Mlp) and isinstance(net, ORTModule) and not isinstance(model, ORTModule)
    assert type(net).__name__ == "Mlp" and repr(net) == repr(model)
    assert inspect.signature(net.forward) == inspect.signature(model.forward)
    assert inspect.signature(type(net).forward) == inspect.signature(Mlp.forward)
    assert net.module is model and net.head is model.head
    net.note = "shared"
    assert model.note == "shared"


def test_module_itself_stays_eager():
    model = Mlp()
    net = ORTModule(model)
    x = torch.randn(4, 6)
    torch.testing.assert_close(net(x), model(x))
    assert type(model(x).grad_fn).__name__ == "AddmmBackward0" != type(net(x).grad_fn).__name__


def test_only_modules_can_be_wrapped():
    with pytest.raises(TypeError, match="not function"):
        ORTModule(lambda x: x)


def test_child_named_module_wins():
    model = nn.Sequential(collections.OrderedDict(module=nn.Linear(6, 3)))
    assert ORTModule(model).module is model[0]


def test_sequential_is_indexed_and_sliced():
    net = ORTModule(conv_net())
    assert len(net) == 5 and net[0] is net.module[0] and type(net[1:3]) is nn.Sequential and len(net[1:3]) == 2


def test_patched_forward_stays_on_the_wrapper():
    model = Mlp()
    net, x = ORTModule(model), torch.randn(4, 6)
    original = net.forward
    net.forward = lambda x: original(x) + 1
    torch.testing.assert_close(net(x), model(x) + 1)
    del net.forward
    torch.testing.assert_close(net(x), model(x))


def through_torch_save(net):
    file = io.BytesIO()
    torch.save(net, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_copy_is_a_wrapper_with_its_own_weights_and_the_same_settings(duplicate):
    net, x = ORTModule(Mlp(), eager_rng=True), torch.randn(4, 6)
    net.__dict__["owner"] = [net]
    before = net(x).detach()
    twin = duplicate(net)
    torch.testing.assert_close(train_step(twin, x).detach(), before)
    assert torch.equal(net(x), before) and not torch.equal(twin(x), before)
    assert twin.owner[0] is twin and twin._ortmodule_session.settings.eager_rng


def test_pickle_opens_where_its_debug_folder_is_gone(tmp_path):
    (folder := tmp_path / "graphs").mkdir()
    stored = pickle.dumps(ORTModule(Mlp(), save_onnx=True, onnx_prefix="net", save_onnx_path=folder))
    folder.rmdir()
    with pytest.warns(UserWarning, match="saves no graphs"):
        assert pickle.loads(stored)(torch.randn(4, 6)).shape == (4, 3)


def test_shallow_copy_has_its_own_attributes():
    net = ORTModule(Mlp())
    twin = copy.copy(net).eval()
    assert isinstance(twin, ORTModule) and twin.head is net.head and net.training


def test_wrapped_part_and_wrapped_whole(wrap):
    def wrap_part(model):
        model[0] = wrap(model[0])
        return model

    for wrapper in (wrap_part, lambda model: wrap(wrap_part(model)), lambda model: wrap(wrap(model))):
        assert_parity(wrapper, nn.Sequential(Mlp(), nn.Tanh(), nn.Linear(3, 2)), three_steps(4, 6))


def test_inner_wrapper_joins_the_outer_graph():
    net = ORTModule(nn.Sequential(ORTModule(Mlp()), nn.Tanh()))
    net(torch.randn(4, 6))
    assert len(explain(net).graphs) == 1 and not explain(net).graph_breaks


def test_twenty_wrappers_of_one_class():
    for width in range(2, 22):
        model = Mlp()
        model.head = nn.Linear(8, width)
        net, x = ORTModule(model), torch.randn(width, 6)
        torch.testing.assert_close(net(x), model(x))
        assert len(explain(net).graphs) == 1


def test_threads_share_a_wrapper():
    model = Mlp()
    net, failures = ORTModule(model), []

    def work(rows):
        try:
            for step in range(20):
                x = torch.full((rows + step % 2, 6), step / 10)
                found, expected = (torch.autograd.grad(own(x).sum(), model.body.weight) for own in (net, model))
                torch.testing.assert_close(found, expected)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (2, 4, 6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def test_no_setting_of_torch_changes():
    def settings():
        return torch._dynamo.config.get_config_copy(), torch.distributions.Distribution._validate_args

    before = settings()
    train_step(ORTModule(Mlp()), torch.randn(4, 6))
    assert settings() == before


def test_own_torch_compile_is_not_mixed_up_with_the_wrapper():
    graphs, model, x = [], Mlp(), torch.randn(4, 6)
    net = ORTModule(model)
    net(x), net(x[:3])
    compiled = torch.compile(model, backend=lambda module, inputs: graphs.append(inputs) or module.forward)
    torch.testing.assert_close(compiled(x), net(x))
    assert len(graphs) == 1 and not any(isinstance(value, torch.SymInt) for value in graphs[0])
