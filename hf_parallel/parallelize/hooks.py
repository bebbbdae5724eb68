"""A user's hooks on modules, whenever they are added.

A hook that only looks, or that treats all values alike, runs on what the rank has. Once one is seen to do more, or if
a loss may use what they keep, hooks get whole sequences. Where no whole tensor can be had, such a hook is refused.
"""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from hf_parallel.distributed.mesh import Mesh
from hf_parallel.modeling.introspection import HOOK_TABLES, is_users_hook
from hf_parallel.modeling.structure import ModelStructure
from hf_parallel.parallelize.backbones import Backbones
from hf_parallel.parallelize.hidden_states import HiddenStates
from hf_parallel.parallelize.hook_messages import APART, HookMessages, Site, lost_message
from hf_parallel.tensor_parallel.style import Sharding
from hf_parallel.utils.pytree import map_tensors, tensors_in

_aten = torch.ops.aten
_COPIES = {_aten.detach, _aten.alias, _aten._to_copy, _aten.lift_fresh, _aten.zeros_like, _aten.ones_like}


class HookChangesTensors(ValueError):
    """So the step must start again."""


class UserHooks:
    def __init__(
        self,
        model: nn.Module,
        structure: ModelStructure,
        backbones: Backbones,
        sharding: Sharding,
        states: HiddenStates,
        mesh: Mesh,
        refuse: Callable[[ValueError], NoReturn],
        defer: Callable[[ValueError], None],
    ) -> None:
        self._names = {module: name or "the model" for module, name in {model: "", **structure.names}.items()}
        self._stacks, self._blocks, self._backbones, self._mesh = structure.stacks, [*structure.blocks], backbones, mesh
        self._in_blocks = {module for block in self._blocks for module in block.modules()}
        self._split_blocks = [block for stack in structure.main_stacks for block in stack]
        self._in_split_blocks = {module for block in self._split_blocks for module in block.modules()}
        # In these, tensor parallelism has split features, heads or rows. A row-parallel layer's output is summed.
        owners = {region.owner for region in sharding.regions.values()} | sharding.uncompiled
        self._inside_owners = {part for owner in owners for part in owner.modules() if part is not owner}
        self._rows = {layer for layer, region in sharding.regions.items() if layer not in region.columns}
        self.states, self.refuse, self.defer = states, refuse, defer
        self.are_here = False  # on this rank
        self.change_tensors = False  # as all ranks have heard
        self.see_whole = self.in_step = False
        self.messages = HookMessages(len(states.stages.assignment.stages)) if states.stages else None
        self._stage_of = states.stages.stages_of_modules() if states.stages else {}
        self._everywhere: dict[str, bool] = {}  # each module that has a hook on some rank, and whether on all peers

    def refresh(self, *, loss_may_use_them: bool) -> None:
        """All ranks call this before a step. A hook that only some of them have cannot all-gather."""
        mine = list(filter(_has_any, self._names))
        self.are_here, self.see_whole = bool(mine), loss_may_use_them or self.change_tensors
        self._wrap(mine)
        offer = self._mesh.pp.rank, {self._names[module] for module in mine}
        everyone = self._mesh.world.all_gather_object(offer) if self.see_whole else []
        peers = [names for pp_rank, names in everyone if pp_rank == self._mesh.pp.rank]
        self._everywhere = {name: all(name in names for names in peers) for _, names in everyone for name in names}
        if self.messages:
            self.messages.survey([*self._sites([*mine, *filter(_has_any, self._listed())])])
            if self.see_whole and (fault := lost_message(self._mesh.world.all_gather_object(self.messages.seen))):
                raise fault

    def wrapping_new(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Around a backbone, for hooks that a loss adds just before it calls the model, or a script outside a step."""
        if self.see_whole or not self.in_step:
            self._wrap(filter(_has_any, (*self._in_blocks, *self._listed())))
        return forward(*args, **kwargs)

    def first_in_a_block(self) -> str | None:
        return next((self._names[module] for module in self._hooked() if module in self._in_blocks), None)

    def are_inside_backbones(self) -> bool:
        """Also those that the running loss has added."""
        inside = self._backbones.inside
        return not inside.isdisjoint(self._hooked()) or any(map(_has_any, (*inside, *self._listed())))

    def may_gather(self, module: nn.Module) -> bool:
        return self.see_whole and self._everywhere.get(self._names[module], True)

    def _listed(self) -> list[nn.Module]:
        """A running pipeline has put stand-ins for the blocks into their lists."""
        return [block for stack in self._stacks for block in stack]

    def _hooked(self) -> list[nn.Module]:
        return [module for module, name in self._names.items() if name in self._everywhere]

    def _sites(self, modules: Iterable[nn.Module]) -> Iterator[Site]:
        for module, table in product(modules, HOOK_TABLES):
            real: Any = module if module in self._names else module.block
            for hook in filter(is_users_hook, getattr(module, table).values()):
                func = hook.func if isinstance(hook, _Hook) else hook
                yield Site(func, real, self._name_of(func, real, table), self._stage_of.get(real), "backward" in table)

    def _name_of(self, hook: Callable[..., Any], module: nn.Module, table: str) -> str:
        name = f"{getattr(hook, '__name__', type(hook).__name__)} on {self._names[module]}"
        return name + " (backward)" * ("backward" in table)

    def _wrap(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for table in HOOK_TABLES:
                for key, hook in getattr(module, table).items():
                    if is_users_hook(hook) and not isinstance(hook, _Hook):
                        real: Any = module if module in self._names else getattr(module, "block", None)
                        getattr(module, table)[key] = self._wrapped(real, table, hook) if real in self._names else hook

    def _wrapped(self, module: nn.Module, table: str, hook: Callable[..., Any]) -> "_Hook":
        returns_output = table in ("_forward_hooks", "_backward_pre_hooks")
        in_block, in_owner = module in self._in_split_blocks, module in self._inside_owners
        return _Hook(
            hook,
            self,
            module,
            self._name_of(hook, module, table),
            sees_features_split=in_owner and not (module in self._rows and returns_output),
            takes_shard=in_block and module is not self._split_blocks[0] and not in_owner,
            gives_shard=in_block and module is not self._split_blocks[-1],
            sees_output=table != "_forward_pre_hooks",
            returns_output=returns_output,
        )


@dataclass(frozen=True, eq=False)
class _Hook:
    func: Callable[..., Any]
    hooks: UserHooks
    module: nn.Module
    name: str
    sees_features_split: bool
    takes_shard: bool  # of the tokens, if they are split
    gives_shard: bool
    sees_output: bool  # or its gradient, as the last argument. Those before it are inputs or their gradients.
    returns_output: bool

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        states, messages = self.hooks.states, self.hooks.messages
        sees_shards = self.sees_features_split or states.context or states.sequence
        if torch.compiler.is_compiling() and not (sees_shards or (messages and messages.shares(self.name))):
            return self.func(module, *given)
        return self._uncompiled(module, given)

    def __reduce__(self) -> Any:
        """A copy of the model gets the user's own hook."""
        return next, (iter([self.func]),)

    @torch.compiler.disable
    def _uncompiled(self, module: nn.Module, given: tuple[Any, ...]) -> Any:
        messages, stages = self.hooks.messages if self.hooks.in_step else None, self.hooks.states.stages
        try:
            with stages.without_proxies() if stages else nullcontext():
                if messages and messages.shares(self.name):
                    return self._sharing_state(messages, module, given)
                return self._run(module, given)
        except (LookupError, AttributeError, TypeError, NameError) as error:  # as a value that is missing causes
            if not (messages and (writer := messages.first_out_of_reach(self.name))):
                raise
            at = traceback.extract_tb(error.__traceback__)[-1]
            failure = f"The hook {self.name} failed with {error!r} at {at.filename}:{at.lineno}."
            self.hooks.defer(ValueError(f"{failure} If it needs what the hook {writer} keeps, that is why. {APART}"))
            return None

    def _sharing_state(self, messages: HookMessages, module: nn.Module, given: tuple[Any, ...]) -> Any:
        start_again, tensors = partial(self.hooks.defer, HookChangesTensors()), tensors_in(given)
        versions = [tensor._version for tensor in tensors]
        with messages.watching(self.name, on_doubt=start_again):
            result = self._run(module, given)
        is_new = not {*map(id, tensors_in(result))} <= {*map(id, tensors)}
        changes = is_new or versions != [tensor._version for tensor in tensors]
        if changes and self.name not in messages.cleared:
            messages.seen.changed_a_tensor.add(self.name)
            start_again()
            return None  # It may hold another micro-batch's graph.
        return result

    def _run(self, module: nn.Module, given: tuple[Any, ...]) -> Any:
        hooks, states = self.hooks, self.hooks.states
        sees_tokens_split = states.are_split and (self.takes_shard or (self.gives_shard and self.sees_output))
        if self.sees_features_split or not hooks.may_gather(self.module):
            is_final = self.sees_features_split or (sees_tokens_split and (hooks.see_whole or not hooks.in_step))
            return self._on_shards(module, given, is_final=is_final)
        if not sees_tokens_split:
            return self.func(module, *given)
        if any(states.is_shard(tensor) or states.is_whole(tensor) for tensor in tensors_in(given)):
            return self._on_whole(module, given)
        return self._on_shards(module, given, is_final=True)

    def _on_whole(self, module: nn.Module, given: tuple[Any, ...]) -> Any:
        states, gathered = self.hooks.states, []

        def whole(tensor: Tensor) -> Tensor:
            if not states.is_shard(tensor):
                return tensor
            copy = (before := states.whole(tensor)).clone()
            gathered.append((tensor, copy, before))
            return copy

        are_shards = [self.takes_shard] * (len(given) - self.sees_output) + [self.gives_shard] * self.sees_output
        shown = [map_tensors(whole, x) if is_shard else x for x, is_shard in zip(given, are_shards, strict=True)]
        with states.sequence.with_all_tokens() if states.sequence else nullcontext():
            result = self.func(module, *shown)
        for shard, copy, before in gathered:
            # An earlier stage's block gives NaN.
            if copy._version or copy._backward_hooks or not torch.allclose(copy, before, 0, 0, equal_nan=True):
                shard.copy_(states.shard(copy))
        if not (self.gives_shard if self.returns_output else self.takes_shard):
            return result
        as_given = {id(tensor) for tensor in tensors_in(given)}
        return map_tensors(lambda x: states.shard(x) if states.is_whole(x) and id(x) not in as_given else x, result)

    def _on_shards(self, module: nn.Module, given: tuple[Any, ...], *, is_final: bool) -> Any:
        """Unless this `is_final`, the step can start again and give the hook more."""
        hooks, tensors = self.hooks, [tensor for tensor in tensors_in(given) if type(tensor) is Tensor]
        may_start_again = hooks.in_step and not (is_final or hooks.see_whole)
        known = {key for tensor in tensors for key in tensor._backward_hooks or ()}
        try:
            with _Pointwise(tensors) as watcher:
                result = self.func(module, *given)
        except (IndexError, RuntimeError):  # It may count on whole sequences.
            if not (may_start_again and (hooks.states.context or hooks.states.sequence)):
                raise
            hooks.defer(HookChangesTensors())
            return None
        for table in filter(None, (tensor._backward_hooks for tensor in tensors)):  # A hook may add one on a gradient.
            for key in [key for key in table.keys() - known if is_users_hook(table[key])]:
                table[key] = partial(self._on_gradient, table[key], is_final)
        is_new = not {*map(id, tensors_in(result))} <= {*map(id, tensors_in(given))}
        changes, splits_tokens = is_new or watcher.has_written, hooks.states.context or hooks.states.sequence
        if changes and watcher.other and is_final:
            (hooks.defer if hooks.in_step else hooks.refuse)(
                ValueError(
                    f"The hook {self.name} changes a tensor of which this rank has only a shard, and does not "
                    f"treat all values alike ({watcher.other}). Put it on the block or on one of the block's own "
                    "layers, on all ranks. Or use pp_size or dp_shard_size."
                )
            )
        # Even one that treats all values alike may use the length, or what another hook has kept.
        if changes and may_start_again and (watcher.other or splits_tokens):
            hooks.defer(HookChangesTensors())
        return result

    def _on_gradient(self, hook: Callable[[Tensor], Any], is_final: bool, gradient: Tensor) -> Any:
        return replace(self, func=lambda _, each: hook(each))._on_shards(self.module, (gradient,), is_final=is_final)


class _Pointwise(TorchDispatchMode):
    def __init__(self, given: Iterable[Tensor]) -> None:
        super().__init__()
        self._memory = {tensor.untyped_storage().data_ptr() for tensor in given}
        self.other: object = None  # the first operator that is not
        self.has_written = False  # to one of the `given` tensors. Through `.data`, its version would not show that.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A trained weight needs a gradient from all ranks' shards.
        is_trained = any(isinstance(tensor, nn.Parameter) and tensor.requires_grad for tensor in tensors_in(args))
        if is_trained or (torch.Tag.pointwise not in func.tags and func.overloadpacket not in _COPIES):
            self.other = self.other or func.overloadpacket
        if func.overloadpacket.__name__.endswith("_") and type(args[0]) is Tensor:
            self.has_written |= args[0].untyped_storage().data_ptr() in self._memory
        return func(*args, **kwargs or {})


def _has_any(module: nn.Module) -> bool:
    if not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks):
        return False
    return any(is_users_hook(hook) for table in HOOK_TABLES for hook in getattr(module, table).values())
