"""A recurrent layer that is given a PackedSequence has no graph, since a tensor's values are its sizes.

Its `forward` runs as plain Python, with our kernels in the place of torch's functions.
"""

import functools
import types
from typing import Any

from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ortmodule.private.dynamo.conversion import Guards, verdict_to_run
from ortmodule_kernels import recurrent

_FORWARDS = [kind.forward.__code__ for kind in (nn.RNN, nn.LSTM, nn.GRU)]
_THEIRS, _OURS = "_VF", "___ortmodule_cells"
_CELLS = types.SimpleNamespace(**{cell: functools.partial(recurrent.run, cell) for cell in recurrent.GATES})


def take_over(frame: Any) -> Any:
    code = frame.f_code
    if not (any(code is forward for forward in _FORWARDS) and _is_packed_on_cpu(frame.f_locals)):
        return None
    frame.f_globals[_OURS], guards = _CELLS, Guards()
    guards.root.add_lambda_guard(_is_packed_on_cpu, ["packed"], None)
    return verdict_to_run(code.replace(co_names=tuple(_OURS if x == _THEIRS else x for x in code.co_names)), guards)


def _is_packed_on_cpu(scope: Any) -> bool:
    return isinstance(given := scope["input"], PackedSequence) and given.data.is_cpu
