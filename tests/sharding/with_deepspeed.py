"""Scenarios for two ranks, with DeepSpeed."""

import tempfile

import accelerate
import deepspeed
import torch
import torch.distributed as dist
import transformers
from disagreement import MAY_FALL_BACK, Tangled, assert_only_last_rank_fell_back, failing_on_last_rank
from training import VOCABULARY, bypassing_logits, language_loss, llama

from ortmodule import ORTModule, explain

deepspeed.ops.__compatible_ops__.clear()  # gloo does the work, so nothing need be built


def configuration(stage):
    """Buckets hold a few gradients each, and small weights are released too."""
    zero = dict(stage=stage, reduce_bucket_size=3000)
    if stage == 3:
        zero |= dict(stage3_param_persistence_threshold=0, stage3_max_reuse_distance=0, stage3_prefetch_bucket_size=0)
    batches = dict(train_micro_batch_size_per_gpu=3, gradient_accumulation_steps=1, gradient_clipping=1.0)
    return batches | dict(zero_optimization=zero, zero_allow_untested_optimizer=True)


def weights_of(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: x.detach().clone() for name, x in model.named_parameters()}


def steps_of(net, backward, step):
    loss_of, losses = language_loss((8, 11, 6 + dist.get_rank(), 8), dist.get_rank()), []
    for number in range(4):
        backward(loss := loss_of(net, number))
        step()
        losses.append(loss.detach())
    return losses


def optimizer_for(model):
    return torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.1)


def by_engine(model, stage):
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=configuration(stage))
    return steps_of(engine, engine.backward, engine.step), weights_of(model)


def by_accelerate(model, stage):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=configuration(stage), zero3_init_flag=False)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    net, optimizer = accelerator.prepare(model, optimizer_for(model))
    assert net.zero_optimization_stage() == stage
    return steps_of(net, accelerator.backward, optimizer.step), weights_of(model)


def by_trainer(model, stage):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    rows = [dict(input_ids=ids, labels=ids) for ids in torch.arange(24 * 8).view(24, 8) * 7 % VOCABULARY]
    options = dict(per_device_train_batch_size=3, max_steps=3, optim="sgd", learning_rate=0.1, save_strategy="no")
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, deepspeed=configuration(stage), report_to=[], **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    return loss, weights_of(model)


def assert_like_eager(train, stage, make=lambda: llama(3), **settings):
    expected = train(make(), stage)
    torch.testing.assert_close(train(net := ORTModule(make(), **settings), stage), expected, rtol=1e-4, atol=1e-5)
    return explain(net)


def assert_each_stage_like_eager(train):
    for stage in (1, 2, 3):
        report = assert_like_eager(train, stage)
        assert report.share >= 0.9 and len(report.graphs) <= (8 if stage == 3 else 1), report
        assert all("ZeRO-3" in cause for cause in report.graph_breaks), report


def through_accelerate():
    assert_each_stage_like_eager(by_accelerate)


def through_trainer():
    assert_each_stage_like_eager(by_trainer)


def frozen_table_and_checkpoints():
    """The first block's arguments then have no gradient."""

    def make():
        model = llama(3)
        model.gradient_checkpointing_enable()
        model.disable_input_require_grads()
        model.model.embed_tokens.requires_grad_(False)
        return model.train()

    assert assert_like_eager(by_engine, 3, make).share >= 0.9


def hooks_on_the_logits_cost_nothing():
    with bypassing_logits():
        assert_like_eager(by_engine, 2, lambda: llama(vocab_size=1024))


def tangled_weights():
    """All are in one bucket, so another order would mix their gradients up without a word."""

    def train(model, stage):
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_for(model), config=configuration(stage))
        engine.backward(engine(torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(dist.get_rank())))[0])
        engine.step()
        return weights_of(model)

    with failing_on_last_rank():
        assert_only_last_rank_fell_back(assert_like_eager(train, 2, Tangled, **MAY_FALL_BACK))


def one_rank_fails():
    for stage in (2, 3):
        with failing_on_last_rank():
            assert_only_last_rank_fell_back(assert_like_eager(by_engine, stage, **MAY_FALL_BACK))
