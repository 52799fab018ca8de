"""Where Dynamo gets Python wrong: numbers, names that change later, closures and containers. See corrections.py."""

import collections
import functools
import inspect
import operator
import re
import types
from typing import Any

import torch
from torch import nn

from ortmodule.fallback import is_ours, is_users
from ortmodule.private.dynamo import growing
from ortmodule.private.dynamo.corrections import QUANTIZATION, corrects, end_graph, variables
from ortmodule.private.dynamo.portraits import defaults_of, is_settled
from ortmodule.private.names import optional, private

install_guard = private("torch._dynamo.guards.install_guard")
GuardBuilder = private("torch._dynamo.guards.GuardBuilder")
source = private("torch._dynamo.source")
current_frame = private("torch._dynamo.symbolic_convert.InstructionTranslator.current_tx")
NoAttribute = private("torch._dynamo.exc.ObservedAttributeError", "containers")
guard_scope = private("torch._dynamo.guards._get_closure_vars", "containers")

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")  # in place too
_SCOPE = re.compile(r"\b([GL])\[")  # in the name of a source
_RANDOM = re.compile("rand|dropout|normal|uniform|bernoulli|multinomial")


def _once(tx: Any, *key: Any) -> bool:
    """True the first time in a graph."""
    seen = vars(tx.output).setdefault("ortmodule_seen", set())
    return key not in seen and not seen.add(key)


@corrects("integer_arithmetic", "variables.SymNodeVariable.create")
def _compute_number(original: Any, tx: Any, proxy: Any, *args: Any, **kwargs: Any) -> Any:
    """A symbolic integer ignores the digits of `round`."""
    node = proxy.node
    has_digits = node.target in (round, "__round__") and len(node.args) + len(node.kwargs) > 1
    if has_digits and isinstance(node.all_input_nodes[0].meta.get("example_value"), torch.SymInt):
        end_graph("a size that changes is rounded to digits")
    return original(tx, proxy, *args, **kwargs)


@corrects("chunked_loops", "variables.BuiltinVariable.call_function")
def _call_builtin(original: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """`for start in range(0, length, 4096)` depends on the number of chunks. Dynamo would guard the length itself."""
    if builtin.fn is range and len(args) == 3 and tx.next_instruction.opname == "GET_ITER":
        start, stop, step = (argument.realize() for argument in args)
        if isinstance(stop, variables.SymNodeVariable) and start.is_python_constant() and step.is_python_constant():
            first, size = start.as_python_constant(), step.as_python_constant()
            if isinstance(stop.sym_num, torch.SymInt) and type(first) is type(size) is int and size > 1:
                count = int((stop.sym_num - first + size - 1) // size)
                args = [start, variables.ConstantVariable.create(first + count * size), step]
    return original(builtin, tx, args, kwargs)


@corrects("numpy_scalars", "variables.BuiltinVariable.call_function")
def _operate(original: Any, operator: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """To eager a NumPy scalar is a number. Dynamo makes it a tensor, whose dtype then counts for the result's."""
    is_arithmetic = getattr(operator.fn, "__name__", "").removeprefix("i") in _ARITHMETIC
    kinds = [type(each.realize()) for each in args] if is_arithmetic else []
    if set(kinds) == {variables.TensorVariable, variables.NumpyNdarrayVariable} and len(args) == 2:
        at = kinds.index(variables.NumpyNdarrayVariable)
        number, x = (args[index].as_proxy().node.meta["example_value"] for index in (at, 1 - at))
        like = torch.result_type(x, 1.0 if number.is_floating_point() else 1)
        if not (number.dim() or number.is_complex()) and torch.result_type(x, number) != like:
            cast = tx.output.create_proxy("call_method", "to", (args[at].as_proxy(), like), {})
            args = [variables.builder.wrap_fx_proxy(tx, cast) if index == at else args[index] for index in range(2)]
    return original(operator, tx, args, kwargs)


def _guard_absence(table: Any, name: str) -> None:
    guard = getattr(GuardBuilder, "DICT_NOT_CONTAINS", None)
    options = {} if guard else {"invert": True}
    install_guard(table.make_guard(functools.partial(guard or GuardBuilder.DICT_CONTAINS, key=name, **options)))


@corrects("changed_names", "symbolic_convert.InstructionTranslatorBase.load_builtin")
def _load_builtin(original: Any, tx: Any, instruction: Any) -> Any:
    """A later cell of a notebook may define a global of that name."""
    name, scope = instruction.argval, tx.f_globals
    if name not in scope and is_users(tx.f_code.co_filename) and _once(tx, id(scope), name):
        _guard_absence(source.GlobalSource(tx.output.install_global_by_id("___scope", scope)), name)
    return original(tx, instruction)


@corrects("changed_names", "variables.UserDefinedObjectVariable.get_source_by_walking_mro")
def _find_in_class(original: Any, variable: Any, *args: Any) -> Any:
    """A method may be replaced, and what a class inherits it may later get of its own."""
    kind, name, found = type(variable.value), args[-1], original(variable, *args)
    member = inspect.getattr_static(kind, name)
    if member is not vars(nn.Module).get(name) and _once(current_frame(), kind, name):
        if name not in vars(kind):
            _guard_absence(source.TypeDictSource(variable.cls_source), name)
        if isinstance(member, types.FunctionType):
            install_guard(found.make_guard(GuardBuilder.CLOSURE_MATCH))
        elif isinstance(member, classmethod | staticmethod):
            install_guard(source.AttrSource(found, "__func__").make_guard(GuardBuilder.CLOSURE_MATCH))
    return found


def _guard_attribute(owner: Any, name: str) -> None:
    if owner.source and "attr" in inspect.signature(GuardBuilder.HASATTR).parameters:
        install_guard(owner.source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))
    elif owner.source:
        install_guard(source.AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))


def _guard_attributes(tx: Any, owner: Any) -> None:
    """What is absent from `__dict__` has no guard."""
    is_read_by_user = owner.source and is_users(tx.f_code.co_filename)
    if is_read_by_user and isinstance(owner.realize(), variables.UserDefinedObjectVariable):
        install_guard(source.AttrSource(owner.source, "__dict__").make_guard(GuardBuilder.DICT_KEYS_MATCH))


@corrects("changed_names", "variables.BuiltinVariable.call_function")
def _call_vars(original: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if builtin.fn is vars and args:
        _guard_attributes(tx, args[0])
    return original(builtin, tx, args, kwargs)


@corrects("changed_names", "variables.misc.PythonModuleVariable.call_obj_hasattr")
def _ask_module(original: Any, module: Any, tx: Any, name: str) -> Any:
    """A module of settings may gain a name."""
    if is_users(vars(module.value).get("__file__") or "<module>"):
        _guard_attribute(module, name)
    return original(module, tx, name)


@corrects("changed_names", "variables.builder.make_dupe_guard")
def _guard_for_duplicate(original: Any, first: Any, second: Any) -> Any:
    """Dynamo takes an object that is both global and local for one, and does not guard that."""
    scopes = {match and match[1] for x in (first, second) for match in [x and _SCOPE.search(x.name)]}
    if scopes == {"G", "L"}:
        return functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=second)
    return original(first, second)


@corrects("changed_names", "variables.UnspecializedNNModuleVariable.call_function")
def _call_module(original: Any, module: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Libraries replace `forward` on a class. One of its instances is enough to watch that."""
    kind = type(module.value)
    is_lazy = "_initialize_hook" in vars(module.value)  # its weights would be drawn now, before the graph's numbers
    if is_lazy and any(_RANDOM.search(node.name) for node in tx.output.graph.nodes):
        end_graph("a lazy module is initialised after a random draw")
    if module.source and isinstance(getattr(kind, "forward", None), types.FunctionType) and _once(tx, kind):
        forward = source.AttrSource(source.TypeSource(module.source), "forward")
        install_guard(forward.make_guard(GuardBuilder.CLOSURE_MATCH))
    return original(module, tx, *args, **kwargs)


@corrects("closures", "variables.UserFunctionVariable.bind_args")
def _bind_arguments(original: Any, function: Any, tx: Any, *args: Any) -> Any:
    """A method of an object made in forward has no source. Its state would be neither guarded nor written to."""
    plain = function.fn
    has_state = isinstance(plain, types.FunctionType) and (
        set(plain.__code__.co_freevars) - {"__class__"} or not all(map(is_settled, defaults_of(plain)))
    )
    if has_state and not function.get_source() and is_users(plain.__code__.co_filename):
        name = tx.store_global_weakref_by_id("___function", plain)
        function = variables.UserFunctionVariable(plain, source=source.GlobalWeakRefSource(name))
    return original(function, tx, *args)


@corrects("containers", "variables.builder.VariableBuilder._wrap")
def _wrap_value(original: Any, builder: Any, value: Any) -> Any:
    """Dynamo replays changes to a full deque wrongly, and checks the order that an OrderedDict had before any move."""
    if isinstance(value, collections.deque) and value.maxlen is not None:
        end_graph("forward uses a deque of bounded length")
    if isinstance(value, collections.OrderedDict) and len(value) > 1:
        install_guard(builder.source.make_guard(guard_order))
    return growing.wrap(builder, value) or original(builder, value)


@corrects("containers", "variables.ConstDictVariable.getitem_const_raise_exception_if_absent")
def _look_up(original: Any, table: Any, tx: Any, key: Any) -> Any:
    """Dynamo does not guard that a key is absent. `os.environ.get` is among those that catch the KeyError."""
    if key not in table:
        variables.BuiltinVariable(operator.contains).call_function(tx, [table, key], {})
    return original(table, tx, key)


def guard_order(builder: Any, guard: Any) -> None:
    keys_of, table = collections.OrderedDict.keys, builder.get(guard)
    if id(table) in builder.key_order_guarded_dict_ids:
        check = [f"list(keys_of({builder.arg_ref(guard)})) == keys"]
        scope = guard_scope() | {"keys_of": keys_of, "keys": list(keys_of(table))}
        builder.add_python_lambda_leaf_guard_to_root(check, check, scope)


@corrects("containers", "symbolic_convert.InstructionTranslatorBase._load_attr")
def _load_attribute(original: Any, tx: Any, *args: Any) -> Any:
    name, owner = tx.current_instruction.argval, tx.stack[-1]
    if name == "move_to_end":
        end_graph("an OrderedDict is reordered")
    if name == "__dict__":
        _guard_attributes(tx, owner)
    if not isinstance(name, str):
        return original(tx, *args)
    if found := growing.load_append(tx, owner, name) or _from_class(tx, owner, name):
        tx.stack[-1] = found
        return None
    try:
        return original(tx, *args)
    except NoAttribute:
        _guard_attribute(owner, name)
        raise


def _from_class(tx: Any, owner: Any, name: str) -> Any:
    """Dynamo does not call a descriptor that is read from its class, such as a wrapper's `forward`."""
    if isinstance(owner := owner.realize(), variables.UserDefinedClassVariable) and owner.source:
        member = inspect.getattr_static(owner.value, name, None)
        if inspect.isfunction(getattr(type(member), "__get__", None)) and is_ours(inspect.getfile(type(member))):
            return variables.VariableTracker.build(
                tx, getattr(owner.value, name), source.AttrSource(owner.source, name)
            )
    return None


@corrects("python_random", "variables.UserDefinedObjectVariable.is_supported_random")
@corrects("python_random", "variables.misc.RandomVariable.is_supported_random_obj")
def _never(*_: Any) -> bool:
    """Python's generators are to run for real: Dynamo would keep the draws that it made while tracing."""
    return False


@corrects("quantization", "trace_rules.is_torch_inline_allowed")
def _may_inline(original: Any, file: str) -> bool:
    return file.startswith(QUANTIZATION) or original(file)


@corrects("log_messages", "variables.misc.DebuggingVariable.call_function")
def _defer_log(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo sends only the deferred messages of the outermost function.

    In torch 2.11 it also drops their keywords, and gives the call no result.
    """
    if kwargs:
        end_graph("a message is logged with keywords")
    original(variable, tx.output.root_tx, args, kwargs)
    return variables.ConstantVariable.create(None)


@corrects(
    "parameter_lists",
    "variables.UnspecializedNNModuleVariable.unpack_var_sequence",
    only_if=optional("torch._dynamo.variables.VariableTracker.force_unpack_var_sequence"),
)
def _unpack_module(original: Any, module: Any, tx: Any) -> Any:
    """A ParameterList iterates by a generator, which older Dynamos unpack only when forced."""
    if getattr(module.value_type, "__iter__", None) is not nn.ParameterList.__iter__:
        return original(module, tx)
    iterate = variables.VariableTracker.build(tx, nn.ParameterList.__iter__)
    return tx.inline_user_function_return(iterate, [module], {}).force_unpack_var_sequence(tx)
