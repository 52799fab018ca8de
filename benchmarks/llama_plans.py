"""Plans for `parallelize_module` on the Llama of Transformers."""

from torch.distributed.tensor import Replicate, Shard, parallel


def column_and_row_plan():
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    layer = dict.fromkeys(columns, parallel.ColwiseParallel())
    layer |= dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), parallel.RowwiseParallel())
    return {f"model.layers.*.{name}": style for name, style in layer.items()}


def loss_plan():
    """The logits stay sharded for `loss_parallel`."""
    return column_and_row_plan() | {"lm_head": parallel.ColwiseParallel(use_local_output=False)}


def sequence_plan():
    """The residual stream is a DTensor, and the logits stay sharded for `loss_parallel`."""
    along = dict(output_layouts=Shard(1), use_local_output=False)
    layer = {
        "input_layernorm": parallel.SequenceParallel(),
        "self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        ),
        "self_attn.o_proj": parallel.RowwiseParallel(**along),
        "post_attention_layernorm": parallel.SequenceParallel(),
        "mlp": parallel.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "mlp.down_proj": parallel.RowwiseParallel(**along),
    }
    return column_and_row_plan() | {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=Replicate(), **along),
        **{f"model.layers.*.{name}": style for name, style in layer.items()},
        "model.norm": parallel.SequenceParallel(),
        "lm_head": parallel.ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
