"""What a trace holds at a call, in a form that compares: the arguments, and all that it has changed of real objects."""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor, fx

from ortmodule.private.dtensor import DTensor, local_of, spec_of
from ortmodule.private.dynamo.corrections import corrects, notes_of, variables
from ortmodule.private.dynamo.witnesses import Scope
from ortmodule.private.work import hint

_clock = itertools.count()


class Unlike(Exception):
    pass


@corrects("repeated_blocks", "side_effects.SideEffects.check_allowed_side_effect")
def _before_mutation(original: Any, effects: Any, item: Any) -> Any:
    vars(effects)["ortmodule_time"] = next(_clock)
    if isinstance(item.mutation_type, variables.base.ValueMutationExisting | variables.base.AttributeMutationExisting):
        _mutated(effects)[id(item)] = item
    return original(effects, item)


def _mutated(effects: Any) -> dict[int, Any]:
    return vars(effects).setdefault("ortmodule_mutated", {})


def mutated_objects(output: Any, scope: Scope) -> set[int]:
    return {id(scope[item.source]) for item in _mutated(output.side_effects).values() if _has_object(item)}


def _has_object(item: Any) -> bool:
    return item.source is not None and not isinstance(item, variables.NewGlobalVariable)


def is_constant(x: Any) -> bool:
    """`isinstance` would make Dynamo guard a value that it has not looked at."""
    return issubclass(type(x.unwrap()), variables.ConstantVariable)


def other_traces(output: Any) -> list[int]:
    """What a call may leave behind beside nodes, guards and mutations."""
    hooks, unguarded = output.side_effects.tensor_hooks, notes_of(output).unguarded
    return list(map(len, (output.root_tx.debug_locals, output.random_calls, hooks, unguarded)))


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def kind_of(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return str(getattr(x, "real_obj", x))  # of a mesh
    if type(x) is DTensor:
        layout = kind_of(local_of(x))[4:], str(x.shape), spec_of(x).placements, spec_of(x).mesh
        return x.dtype, x.device, x.requires_grad, x.is_leaf, *layout
    sizes = tuple(size.node.expr if isinstance(size, torch.SymInt) else size for size in (*x.shape, *x.stride()))
    return x.dtype, x.device, x.requires_grad, x.is_leaf, sizes, hint(x.storage_offset())


class Call:
    """`arguments` has numbers in place of the graph's `nodes`. What has a source is known by that, in `sources`."""

    def __init__(self, output: Any, args: Any, kwargs: Any, is_result: bool = False) -> None:
        self._effects = output.side_effects
        self.nodes: dict[fx.Node, Any] = {}  # with their variables
        self.sources: list[Any] = []
        self.is_plain = True  # it is made of new tensors, constants, tuples and lists
        self._constants: dict[Any, Any] = {}
        described = tuple(map(self._describe, args)), tuple((name, self._describe(x)) for name, x in kwargs.items())
        modes = (
            torch.is_grad_enabled(),
            *((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")),
        )
        self._form, self._kinds = (described, modes), tuple(kind_of(example_of(node)) for node in self.nodes)
        self.arguments = self._form, self._kinds
        self.state, self._restored = ({}, set()) if is_result else self._state()

    def _state(self) -> tuple[dict[Any, Any], set[Any]]:
        """Also says which attributes have been given the very value that they really have."""
        state, restored = {}, set()
        for key, item in _mutated(self._effects).items():
            if isinstance(item.mutation_type, variables.base.ValueMutationExisting):
                state[key, ""] = self._contents(item, by_identity=True)
            for name, value in self._effects.store_attr_mutations.get(item, {}).items():
                state[key, name] = self._describe(value, by_identity=True)
                real = inspect.getattr_static(vars(item).get("value"), name, self)
                if is_constant(value) and value.as_python_constant() is real:
                    restored.add((key, name))
        return state, restored

    def follows_unchanged(self, earlier: "Call") -> bool:
        state = {key: x for key, x in self.state.items() if key in earlier.state or key not in self._restored}
        return (self._outline(), state) == (earlier._outline(), earlier.state)

    def _outline(self) -> Any:
        """Without sizes, of which a call may have shown two to be equal."""
        return self._form, list(self.nodes), [kind[:4] for kind in self._kinds if isinstance(kind, tuple)]

    def _describe(self, x: Any, by_identity: bool = False) -> Any:
        x = x.unwrap()
        if is_constant(x):
            self._constants[key := (type(x.value), repr(x.value))] = x.value
            return key
        if x.source is not None:
            self.sources.append(x.source)
            self.is_plain = False
            return x.source
        return self._contents(x, by_identity)

    def _contents(self, x: Any, by_identity: bool) -> Any:
        kind = type(x)
        if (
            kind in (variables.TensorVariable, variables.SymNodeVariable)
            and x not in self._effects.store_attr_mutations
        ):
            node = x.as_proxy().node
            if by_identity or (node.op == "placeholder" and kind is variables.SymNodeVariable):
                self.is_plain = False
                return node
            self.nodes.setdefault(node, x)
            return (list(self.nodes).index(node),)
        if kind in (variables.TupleVariable, variables.ListVariable):
            return kind, *(self._describe(item, by_identity) for item in x.items)
        self.is_plain = False
        if kind is variables.ConstDictVariable:
            return kind, *(
                self._describe(each, by_identity) for key, item in x.items.items() for each in (key.vt, item)
            )
        return x, vars(self._effects).get("ortmodule_time")  # whose parts are unknown, so any change may be to one

    def variables_in_place_of(self, other: "Call") -> dict[fx.Node, Any]:
        return dict(zip(other.nodes, self.nodes.values()))

    def rebuild(self, new: dict[fx.Node, Any]) -> Any:
        """A plain result once more, with `new` variables for some of its nodes."""

        def build(described: Any) -> Any:
            if described[0] in (variables.TupleVariable, variables.ListVariable):
                return described[0](list(map(build, described[1:])), mutation_type=variables.base.ValueMutationNew())
            if isinstance(described[0], int):
                node = list(self.nodes)[described[0]]
                return new.get(node, self.nodes[node])
            return variables.ConstantVariable.create(self._constants[described])

        return build(self._form[0][0][0])
