"""Every operator that CUDA's autocast lists, and every composite that capture keeps whole, gives eager's dtype."""

import pytest
import torch

pytest.importorskip("triton")

from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from ortmodule import ORTModule, explain
from scripts.gpu_rehearsal.device import pretended_gpu
from small_models import Program

pytestmark = [pytest.mark.sweep, pytest.mark.may_fall_back]

LISTED = {
    name.removeprefix("aten::").partition(".")[0]
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
}
AROUND_THEM = {"cross_entropy", "interpolate", "upsample_bilinear", "upsample_nearest", "grid_sample", "ctc_loss"}
AROUND_THEM |= {"embedding_bag", "batch_norm", "instance_norm", "max_pool2d", "dropout", "normalize", "softmin"}


def is_concerned(info):
    name = info.name.removeprefix("nn.functional.").replace(".", "_")
    return name in LISTED | AROUND_THEM


def to_gpu(x):
    if not isinstance(x, torch.Tensor):
        return x
    return x.cuda().bfloat16() if x.is_floating_point() else x.cuda()


def dtypes(result):
    return [y.dtype for y in tree_leaves(result) if isinstance(y, torch.Tensor)]


@pytest.mark.parametrize("info", list(filter(is_concerned, op_db)), ids=lambda info: info.formatted_name)
def test_dtypes(info):
    samples = [s for s in info.sample_inputs("cpu", torch.float32) if all(x.numel() > 1 for x in tree_leaves(s.input))]
    with pretended_gpu(), torch.autocast("cuda", torch.bfloat16):
        for sample in samples:
            x, args, kwargs = tree_map(to_gpu, (sample.input, sample.args, sample.kwargs))
            model = Program(lambda m, x, *args, op=info.op, **kwargs: op(x, *args, **kwargs))
            try:
                expected = dtypes(model(x, *args, **kwargs))
            except Exception:
                continue
            net = ORTModule(model)
            assert dtypes(net(x, *args, **kwargs)) == expected
            assert not [cause for cause in explain(net).graph_breaks if "where eager gives" in cause]
            return
    pytest.skip("eager runs no sample on fake tensors")
