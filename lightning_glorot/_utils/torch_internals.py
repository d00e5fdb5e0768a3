"""Every use of a private torch name, so that an upgrade breaks one file."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_glorot._utils.imports import after_import
from lightning_glorot._utils.tensors import is_sharded, tensors_in

Function = TypeVar("Function", bound=Callable[..., Any])

# These are C functions, which cost little at every step.
graph_task_id = torch._C._current_graph_task_id  # It is -1 outside a backward pass.
without_function_modes = torch._C.DisableTorchFunction
set_compiler = torch._C._dynamo.eval_frame.set_eval_frame  # It returns the one before.
frame_at = sys._getframe
version_counter = attrgetter("_version")
# clip_grad_norm_ calls this with the parameters, the limit and the norm, however it was imported.
CLIPPING_BY_NORM = torch.nn.utils.clip_grad, "_clip_grads_with_norm_"


def in_backward() -> bool:
    """Whether autograd is running, as it is when a checkpointed block is recomputed."""
    return graph_task_id() != -1


def is_pass_hidden() -> bool:
    """Whether what runs now is recomputed, transformed, traced, compiled or captured."""
    return bool(
        graph_task_id() != -1
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        or torch.compiler._is_compiling_flag
        or getattr(torch._guards._TLS, "compile_context", None)
        or (torch.cuda._initialized and torch.cuda.is_current_stream_capturing())
    )


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that lets every operator through, and never imports the compiler."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def operator_arguments(operator: Any) -> list[Any]:
    """Those of its schema. A higher-order operator has none."""
    return getattr(getattr(operator, "_schema", None), "arguments", [])


def written_tensors(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The arguments that this call of an operator changes in place."""
    for index, name in _outputs_among_arguments(operator):
        yield from tensors_in(args[index] if index < len(args) else kwargs.get(name))


@functools.cache
def _outputs_among_arguments(operator: Any) -> list[tuple[int, str]]:
    undeclared = ("running_mean", "running_var")  # Batch norm's schemas do not mark these.
    return [
        (index, argument.name)
        for index, argument in enumerate(operator_arguments(operator))
        if getattr(argument.alias_info, "is_write", False) or argument.name in undeclared
    ]


class without_dispatch_modes:
    """Selective checkpointing, for one, counts operations and must not see ours."""

    def __enter__(self) -> None:
        count = torch._C._len_torch_dispatch_stack()
        self._modes = count and [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)]

    def __exit__(self, *exception: Any) -> None:
        while self._modes:
            torch._C._push_on_torch_dispatch_stack(self._modes.pop())


class hidden_from_modes(without_dispatch_modes):
    """Hides our arithmetic from all modes. It runs around every call, so it is no generator."""

    def __enter__(self) -> None:
        self._functions = torch._C.DisableTorchFunction()
        self._functions.__enter__()
        super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__()
        self._functions.__exit__(*exception)


def norms(tensors: list[Tensor]) -> Tensor:
    """The 2-norm of each, outside autograd, and in float32 unless some are in float64."""
    is_wide = torch.float64 in set(map(attrgetter("dtype"), tensors))
    found = torch._foreach_norm(tensors, 2, torch.float64 if is_wide else torch.float32)
    return stacked.detach() if (stacked := torch.stack(found)).requires_grad else stacked


def copies(tensors: list[Tensor]) -> list[Tensor]:
    """A copy of each floating-point tensor, in one operation for each device."""
    made = {d: iter(torch._foreach_mul(there, 1)) for d, there in _by_device(tensors).items()}
    return [next(made[tensor.device]) for tensor in tensors]


def subtract_in_place(tensors: list[Tensor], others: list[Tensor]) -> None:
    for ours, theirs in zip(*(_by_device(x).values() for x in (tensors, others)), strict=True):
        torch._foreach_sub_(ours, theirs)


def _by_device(tensors: list[Tensor]) -> dict[torch.device, list[Tensor]]:
    groups: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.device, []).append(tensor)
    return groups


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` without autograd. The public way to oneDNN would copy the weights first."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def local_shard(tensor: Any) -> Tensor:
    """This rank's part of a DTensor. ``to_local`` would add an operation and a graph node."""
    return tensor._local_tensor


def live_loss_scale(scaler: Any) -> Tensor | None:
    """The tensor that a GradScaler updates in place. It has none before its first loss."""
    return scaler and scaler._scale


def is_still_scaled(scaler: Any) -> bool:
    """Whether a GradScaler is at work, and has unscaled no optimizer's gradients in this step."""
    states = scaler._per_optimizer_states.values() if live_loss_scale(scaler) is not None else None
    return states is not None and all(state["stage"].name == "READY" for state in states)


def is_grad_recorded() -> bool:
    """Also in a custom function's forward, as in a reentrant checkpoint, which will run again."""
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return torch.is_grad_enabled() or is_in_function


def set_global_hooks(before: Any, after: Any, before_compiled: Any) -> None:
    """Register our one set of global hooks, or remove it if given ``None``.

    The first two surround each module's forward. torch's public functions would use a new key each
    time, and cost more. The third comes before each compiled call, and returns what is to follow.
    """
    if compiler := sys.modules.get("torch._dynamo.eval_frame"):
        _CompiledEntry.hook = before_compiled
        if not _CompiledEntry.original:
            _CompiledEntry.original = compiler._is_skip_guard_eval_unsafe_stance
            never_traced(_CompiledEntry.enter)
        entry = _CompiledEntry.enter if before_compiled else _CompiledEntry.original
        vars(compiler)["_is_skip_guard_eval_unsafe_stance"] = entry
    registry: Any = torch.nn.modules.module
    for hooks, hook in (
        (registry._global_forward_pre_hooks, before),
        (registry._global_forward_hooks, after),
        (registry._global_forward_hooks_always_called, after and True),  # Also if forward raises.
    ):
        if hook:
            hooks["lightning_glorot"] = hook
        else:
            hooks.pop("lightning_glorot", None)


class _CompiledEntry:
    """Stands in for a function that each compiled call runs first. torch has no such hook."""

    hook: Any = None
    original: Any = None

    @staticmethod
    def enter() -> Any:
        caller, hook = frame_at(1), _CompiledEntry.hook
        is_eager = caller.f_globals["_stance"].stance == "force_eager"
        if hook and not is_eager and "cleanups" in caller.f_locals:
            compiler = set_compiler(None)  # Older versions have started it by now.
            caller.f_locals["cleanups"].append(hook())
            set_compiler(compiler)
        return _CompiledEntry.original()


@contextmanager
def our_modes_set_aside() -> Iterator[None]:
    """Those that ``push_mode`` has added. One that is removed meanwhile does not come back."""
    stack = torch.overrides._get_current_function_mode_stack()
    ours = [mode for mode in stack if vars(mode).get("is_unwanted") is False]
    remove_mode(*ours)
    for mode in ours:
        vars(mode)["is_unwanted"] = False
    try:
        yield
    finally:
        for mode in reversed(ours):
            if not mode.is_unwanted:
                push_mode(mode)


def push_mode(mode: TorchFunctionMode) -> None:
    """Put a mode beneath the others, since a user's ``with`` block pops whichever is on top.

    Only the mode of ``set_default_device`` stays lower still, since torch looks for it there.
    """
    remove_mode(mode)
    vars(mode)["is_unwanted"] = False
    stack = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    position = int(bool(stack) and stack[0] is default_device)
    for item in (*stack[:position], mode, *stack[position:]):
        _push_mode(item)


def remove_mode(*modes: TorchFunctionMode) -> bool:
    """Take modes off the stack from wherever they are, and say whether one was there.

    torch takes a mode away while it runs, and then puts it back. Such a one goes at the next call.
    """
    for mode in modes:
        vars(mode)["is_unwanted"] = True
    stack = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(stack):
        if not getattr(other, "is_unwanted", False):
            _push_mode(other)
    return any(mode in stack for mode in modes)


def alias(tensor: Tensor) -> Tensor:
    """A leaf of the same class and memory, with its own gradient, hooks and version counter."""
    values = tensor.detach().clone() if tensor.is_inference() else tensor.data
    if type(values) is not type(tensor):
        values = Tensor._make_subclass(type(tensor), values)
    vars(values).update({**vars(tensor), **vars(values)})
    return values.requires_grad_(tensor.requires_grad and tensor.is_leaf)


def memory_id(tensor: Tensor) -> int:
    """A number that is the same for all dense tensors that share their memory."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for many, as under ``vmap`` or ``is_grads_batched``."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def wraps_tensors(tensor: Tensor) -> bool:
    """Whether its class keeps the values in other tensors, as quantized weights often do."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def has_dense_memory(tensor: Tensor) -> bool:
    """Whether a storage, an offset and strides say all there is to say about its values."""
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or wraps_tensors(tensor)
    return tensor.layout == torch.strided and not is_special


def set_memory(tensor: Tensor, storage: Any) -> None:
    """Make a tensor the same view of another storage, unseen by autograd and by its class."""
    with torch._C.DisableTorchFunction():
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        tensor.data = tensor.data.new_empty(0).set_(storage, *layout)


def copy_gradient_hooks(tensor: Any, twin: Tensor, copy: Callable[[Any], Any]) -> None:
    if twin.requires_grad:
        for hook in (tensor._backward_hooks or {}).values():
            twin.register_hook(copy(hook))
        for hook in (tensor._post_accumulate_grad_hooks or {}).values():
            twin.register_post_accumulate_grad_hook(copy(hook))


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed's third stage keeps this parameter in a flat, sharded buffer."""
    return any(hasattr(parameter, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_id"))


def has_sharded_weights(module: nn.Module) -> bool:
    """Whether FSDP or DeepSpeed has split any of the module's parameters among the ranks."""
    # Sharding needs a process group, so without one there is no need to visit each parameter.
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return has_group and any(is_sharded(p) or is_flattened(p) for p in module.parameters())


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """``parameters(recurse=False)`` is slow, and this runs for every module."""
    return [parameter for parameter in module._parameters.values() if parameter is not None]


def own_tensors(module: nn.Module) -> list[Tensor]:
    """Its buffers, and the tensors that are plain attributes."""
    return [x for x in (*vars(module).values(), *module._buffers.values()) if isinstance(x, Tensor)]


def reset_fsdp2(model: nn.Module) -> None:
    """Shard the weights again after a pass that was cut short, where torch can."""
    for module in model.modules():
        if hasattr(type(module), "reset_iter_state") and module._get_fsdp_state()._is_root:  # type: ignore[operator]
            module.reset_iter_state()  # type: ignore[operator]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def compiled_attributes(module: nn.Module) -> list[str]:
    """The names of the module's methods and attributes that torch.compile has wrapped."""
    own = (name for name, value in vars(module).items() if _is_compiled(value))
    cls: type = type(module)
    return [*own, *_compiled_methods(cls)]


def is_compiled(model: nn.Module) -> bool:
    """Whether torch.compile has wrapped the model, one of its modules or one of their methods."""
    return any(map(compiled_attributes, model.modules()))


@functools.lru_cache(1024)
def _compiled_methods(cls: type) -> list[str]:
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return [name for name, value in members.items() if _is_compiled(value)]


def _is_compiled(value: Any) -> bool:
    """torch.compiler.disable leaves the same mark as torch.compile, and one more."""
    marks = vars(value) if isinstance(value, FunctionType) else ()
    return "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks


def uncompiled_function(function: Any) -> Any:
    """What ``torch.compile`` has wrapped in this function, or ``None`` for any other."""
    return function._torchdynamo_orig_callable if _is_compiled(function) else None


def graphs_compiled() -> int:
    """How many graphs torch.compile has made in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"].get("unique_graphs", 0) if utils else 0


def unscales_by_itself(optimizer: Optimizer) -> bool:
    """Whether the optimizer is handed gradients that are still scaled, as fused ones are."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside what ``torch.compile(module)`` returns, or ``None`` for any other."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def graph_captures() -> list[tuple[Any, str]]:
    """Where strict export traces a function without calling it. Any global hook would fail that."""
    module = sys.modules.get("torch._dynamo.functional_export")
    names = "fullgraph_capture", "get_traced_fn"
    return [(module, name) for name in names if hasattr(module, name)]


def never_traced(function: Function) -> Function:
    """Make torch.compile call the function as it is. What that calls may still be compiled."""
    vars(function)["_torchdynamo_disable"] = True
    never_compile_alone(function.__code__)
    return function


@functools.cache
def never_compile_alone(code: CodeType) -> None:
    """It may still be inlined. The compiler is slow to import, so this waits until it is there."""
    after_import("torch._dynamo.eval_frame", lambda module: module.skip_code(code))


def holding(tensors: Iterable[Tensor]) -> nn.Module:
    """A module whose parameters are these very tensors, whatever their class."""
    module = nn.Module()
    module._parameters.update({f"weight_{n}": tensor for n, tensor in enumerate(tensors)})  # type: ignore[misc]
    return module


def has_step_hooks(optimizer: Any) -> bool:
    """One that has not called ``Optimizer.__init__`` has none, and neither has a mere wrapper."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def node_inputs(node: Any) -> list[tuple[list[int], torch.dtype]]:
    """The shape and the dtype of each gradient that a node of the autograd graph takes."""
    return [(metadata.shape, metadata.dtype) for metadata in node._input_metadata]


def node_number(node: Any) -> int:
    """Each thread numbers the nodes of the autograd graph as it makes them."""
    return node._sequence_nr()


def has_saved_tensor_hooks() -> bool:
    """Whether reading a tensor that autograd saves now would run code, as under a checkpoint."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # It refuses if there are any.
            return False
    except RuntimeError:
        return True


def version_of(tensor: Tensor) -> int:
    """A number that grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def forget_workers(loader: Any) -> None:
    """A copy of a DataLoader would share its persistent workers, and reset their epoch."""
    loader._iterator = None
