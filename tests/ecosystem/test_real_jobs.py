"""Real training jobs with one new line. Each must give eager's losses and weights, and must run through the wrapper.

Dropout is off. The jobs use SGD, because Adam hides a wrongly scaled gradient.
"""

import copy
import itertools
import tempfile
import types

import datasets
import lightning
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
import trl
from torch import nn

from coverage_probe import assert_covered, assert_covered_parity, heavy_nodes, is_covered
from parity import randint, randn

STEPS = 5
VOCABULARY = "<pad> <eos> <unk> the a cat dog bird sees likes chases red small old runs sleeps"
WORDS = VOCABULARY.split()
TINY = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)


def training(loss_of, lr=0.05):
    """A scenario of STEPS steps on `loss_of(net)`."""

    def run(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=lr)
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = loss_of(net)
            loss.backward()
            optimizer.step()
            yield loss

    return run


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def causal_lm(kind="llama", **settings):
    tokens = dict(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None)
    config = hf.AutoConfig.for_model(kind, **TINY, **tokens, num_key_value_heads=2, initializer_range=0.1, **settings)
    return hf.AutoModelForCausalLM.from_config(config)


def language_loss(net):
    tokens = 3 + randint(len(WORDS) - 3, 3, 7)
    return net(input_ids=tokens, labels=tokens).loss


@pytest.fixture
def eager_rng(monkeypatch):
    """For models whose forward draws random numbers other than dropout's."""
    monkeypatch.setenv("ORTMODULE_EAGER_RNG", "1")


# The probe itself


@pytest.mark.sweep
def test_probe_tells_a_wrapped_bert_from_a_plain_one(wrap):
    config = hf.BertConfig(**TINY, vocab_size=40, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = hf.BertForSequenceClassification(config)
    lengths = iter(range(6, 100))  # so that a compilation falls among the counted steps

    def count(net):
        with heavy_nodes(warm_up=1) as counts:
            list(training(lambda net: net(randint(40, 3, next(lengths)), labels=randint(2, 3)).loss)(net))
        return counts

    eager = count(model)
    assert not is_covered(eager, count(model))
    assert_covered(eager, count(wrap(model)))


# TRL: its trainers replace the forward of the model they are given, with one that calls the backbone


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def phrases(start=""):
    """24 phrases of two to five words."""
    lengths = (2 + randint(4, 24)).tolist()
    return [start + " ".join(WORDS[3 + i] for i in randint(len(WORDS) - 3, length)) for length in lengths]


def train_with_trl(trainer_class, config_class, net, columns, settings=None, **arguments):
    """The loss and the gradient norm of each step. Activation checkpointing stays on, as is TRL's default."""
    common = dict(max_steps=STEPS, per_device_train_batch_size=4, optim="sgd", learning_rate=0.1, bf16=False)
    quiet = dict(use_cpu=True, logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True)
    with tempfile.TemporaryDirectory() as folder:
        config = config_class(folder, **common | quiet | (settings or {}))
        dataset = datasets.Dataset.from_dict(columns)
        trainer = trainer_class(net, args=config, train_dataset=dataset, processing_class=tokenizer(), **arguments)
        trainer.train()
    log = torch.tensor([[row["loss"], row["grad_norm"]] for row in trainer.state.log_history if "loss" in row])
    assert len(log) == STEPS and log[:, 1].any(), "the job trained nothing"
    return log


def test_trl_sft(wrap):

    def run(net):
        yield train_with_trl(trl.SFTTrainer, trl.SFTConfig, net, dict(prompt=phrases(), completion=phrases(" ")))

    assert_covered_parity(wrap, causal_lm(), run)


@pytest.mark.sweep
def test_trl_dpo(wrap):
    model = causal_lm()
    reference = copy.deepcopy(model)

    def run(net):
        columns = dict(prompt=phrases(), chosen=phrases(" "), rejected=phrases(" "))
        yield train_with_trl(trl.DPOTrainer, trl.DPOConfig, net, columns, ref_model=copy.deepcopy(reference))

    assert_covered_parity(wrap, model, run)


@pytest.mark.sweep
def test_trl_grpo(wrap):

    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    def run(net):
        columns, settings = dict(prompt=phrases()), dict(num_generations=2, max_completion_length=5)
        yield train_with_trl(trl.GRPOTrainer, trl.GRPOConfig, net, columns, settings, reward_funcs=reward)

    assert_covered_parity(wrap, causal_lm(), run)


# Training that never calls the model's forward


def fit_with_lightning(net, batches):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **quiet)
        trainer.fit(net, torch.utils.data.DataLoader(batches, batch_size=None))


def test_lightning_step_that_calls_submodules(wrap):
    """The usual LightningModule: `forward` is for inference, and `training_step` uses the parts."""

    class Autoencoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder, self.losses = mlp(12, 16, 3), mlp(3, 16, 12), []

        def forward(self, x):
            return self.encoder(x)

        def training_step(self, x, index):
            loss = F.mse_loss(self.decoder(self.encoder(x)), x)
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, outputs, *_):
            self.losses.append(outputs["loss"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(net):
        fit_with_lightning(net, [randn(8, 12) for _ in range(STEPS)])
        yield net.losses

    assert_covered_parity(wrap, Autoencoder(), run)


def test_policy_trained_through_another_method(wrap):
    """PPO as in Stable-Baselines3: `forward` acts without gradients, and `evaluate_actions` is what trains."""

    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = mlp(6, 16, 16, 3), mlp(6, 16, 16, 1)

        def forward(self, observations):
            chances, actions = self.actor(observations).log_softmax(-1).max(-1)
            return actions, chances

        def evaluate_actions(self, observations, actions):
            choice = torch.distributions.Categorical(logits=self.actor(observations))
            return self.critic(observations).flatten(), choice.log_prob(actions), choice.entropy()

    def loss_of(net):
        observations, advantages, returns = randn(10, 6), randn(10), randn(10)
        with torch.no_grad():
            actions, old_chances = net(observations)
        values, chances, entropy = net.evaluate_actions(observations, actions)
        ratio = (chances - old_chances).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return 0.5 * F.mse_loss(values, returns) - gain.mean() - 0.01 * entropy.mean()

    assert_covered_parity(wrap, Policy(), training(loss_of))


# A forward that is replaced after wrapping


def test_deep_copy_keeps_a_replaced_forward(wrap):
    """The copy has the new forward, bound to the copy: training it leaves the original alone."""

    def with_skip_connection(self, x):
        return x + type(self).forward(self, x)

    def run(net):
        net.forward = types.MethodType(with_skip_connection, net)
        twin = copy.deepcopy(net)
        for loss in training(lambda twin: F.mse_loss(twin(randn(5, 6)), randn(5, 6)))(twin):
            yield loss, dict(twin.named_parameters())

    assert_covered_parity(wrap, mlp(6, 16, 6), run)


def test_generate_uses_a_replaced_forward(wrap):
    """The new forward bans the even tokens, in training and in sampling alike."""
    banned = torch.arange(len(WORDS)) % 2 == 0

    def run(net):
        original = net.forward

        def forward(input_ids=None, attention_mask=None, **kwargs):
            output = original(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
            output.logits = output.logits - 30.0 * banned
            return output

        def loss_of(net):
            tokens = 3 + 2 * randint(6, 3, 7)
            return F.cross_entropy(net(tokens).logits[:, :-1].transpose(1, 2), tokens[:, 1:])

        net.forward = forward
        yield from training(loss_of)(net)
        yield net.eval().generate(3 + randint(12, 4, 3), max_new_tokens=6, min_new_tokens=6, do_sample=False)

    assert_covered_parity(wrap, causal_lm(), run)


# Detection


def tiny_backbone():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.SiLU(), nn.Conv2d(8, 8, 3, 4, 1), nn.SiLU())
    backbone.out_channels = 8
    return backbone


def scenes():
    """Two images, with one box and with two."""
    images, targets = [], []
    for count in 1, 2:
        corners = 24 * randn(count, 2).sigmoid()
        boxes = torch.cat([corners, corners + 12 + 12 * randn(count, 2).sigmoid()], 1)
        images.append(randn(3, 48, 48).sigmoid())
        targets.append(dict(boxes=boxes, labels=1 + randint(2, count)))
    return images, targets


@pytest.mark.may_fall_back  # matching and sampling boxes may run in eager; the layers may not
@pytest.mark.sweep
def test_faster_rcnn(wrap, eager_rng):
    detection = torchvision.models.detection
    model = detection.FasterRCNN(
        tiny_backbone(),
        min_size=48,
        max_size=48,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 24),), ((1.0,),)),
        rpn_pre_nms_top_n_train=8,
        rpn_post_nms_top_n_train=4,
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(8 * 2 * 2, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
    )
    for layer in model.rpn.head.modules():  # at their small initial weights, rounding would decide the best boxes
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
    assert_covered_parity(wrap, model, training(lambda net: sum(net(*scenes()).values())))


# Common constructs that must not fall back


def speech_config(**settings):
    places = ("hidden", "activation", "attention", "feat_proj", "final")
    front = dict(conv_dim=(8, 8), conv_kernel=(6, 3), conv_stride=(4, 2), num_conv_pos_embeddings=4)
    settings = TINY | front | {f"{place}_dropout": 0.0 for place in places} | settings
    return hf.Wav2Vec2Config(vocab_size=8, num_conv_pos_embedding_groups=2, mask_time_prob=0.0, **settings)


@pytest.mark.sweep
def test_wav2vec2_with_layerdrop(wrap, eager_rng):
    """A skipped layer has no gradient, rather than a zero one."""
    model = hf.Wav2Vec2ForSequenceClassification(speech_config(layerdrop=0.3, classifier_proj_size=8))
    assert_covered_parity(wrap, model, training(lambda net: net(randn(2, 120), labels=randint(2, 2)).loss))


@pytest.mark.sweep
def test_wav2vec2_with_ctc_loss(wrap):
    model = hf.Wav2Vec2ForCTC(speech_config(layerdrop=0.0, ctc_loss_reduction="mean"))

    def loss_of(net):
        heard = torch.arange(120) < torch.tensor([[120], [90]])
        labels = (1 + randint(7, 2, 5)).masked_fill(torch.arange(5) >= 2 + randint(4, 2, 1), -100)
        return net(randn(2, 120), attention_mask=heard.long(), labels=labels).loss

    assert_covered_parity(wrap, model, training(loss_of, lr=0.01))


@pytest.mark.sweep
def test_mixture_of_experts_with_a_loop_over_the_experts(wrap):
    model = causal_lm("mixtral", num_local_experts=4, num_experts_per_tok=2, experts_implementation="eager")
    assert_covered_parity(wrap, model, training(language_loss))
