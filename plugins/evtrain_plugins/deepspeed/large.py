"""Changes to ZeRO-3's large parameters, which are gathered copies or else empty."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn

from evtrain import ConfigError
from evtrain.sharding import DATA, GatheringLayout, Shard, SlicedParameter, Watched, may_be_edited
from evtrain.torch_internals import in_backward, version


class _Absent(SlicedParameter):
    """A parameter's class while it is empty, under which a change through `data` counts too."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.numel():  # it is being gathered
            self.version_when_gathered = version(self)
            self.__class__ = nn.Parameter if self.requires_grad else Watched  # type: ignore[assignment]
        elif value.untyped_storage() is not self.untyped_storage():
            torch.autograd.graph.increment_version(self)
        DATA.__set__(self, value)


class LargeParameters:
    """Keeps what was changed in a gathered parameter, and refuses a change to an empty one."""

    def __init__(self, layout: GatheringLayout, settings: Mapping[str, Any]) -> None:
        self._layout = layout
        self._shards: dict[str, Shard] = {}
        self._parameters: dict[str, Any] = {name: layout.parameters[name] for name in layout.names}
        self._names = {parameter: name for name, parameter in self._parameters.items()}
        self._versions = {name: version(p) for name, p in self._parameters.items()}
        # For each partition that was written since its master copy: whether that changed it.
        self._changed: dict[str, Tensor] = {}
        self._in_forward = False
        # Those that a torch.autograd.grad has reached. Its graph has no hooks to gather them.
        self._held: dict[Any, None] = {}
        # Quantised copies differ from their partitions, though nothing has changed them.
        self.exact = not any(v for k, v in settings.items() if "quantized" in k and "weights" in k)
        for parameter in self._names:
            parameter.partition = partial(self._release, parameter, parameter.partition)

    def follow(self, shards: dict[str, Shard]) -> None:
        self._shards = {name: shard for name, shard in shards.items() if shard.shape.numel()}
        for name in self._shards:
            self._mark_if_absent(self._parameters[name])

    def begin_forward(self) -> None:
        self.refuse_lost_edits()
        self._in_forward = True

    def end_forward(self) -> None:
        """Keep the changes to what is still gathered, before an update changes its partition."""
        if self._in_forward:
            self._in_forward = False
            for name in self._shards:
                self._write_back(name)

    def end_backward(self) -> None:
        for parameter in self._held:
            if not parameter.ds_active_sub_modules:
                parameter.partition()

    def adopt_edits(self) -> None:
        self.end_forward()
        changed, self._changed = self._changed, {}
        flags = torch.stack(list(changed.values())).tolist() if changed else []
        for name in (name for name, flag in zip(changed, flags, strict=True) if flag):
            master = self._shards[name].weight
            partition = self._partition(name).to(master.device)
            master.copy_(torch.where(partition != master.to(partition), partition, master))

    def refuse_lost_edits(self) -> None:
        for name, shard in self._shards.items():
            parameter = self._parameters[name]
            is_assigned = _is_absent(parameter) and parameter.shape == shard.shape
            if is_assigned or version(parameter) != self._versions[name]:
                self._versions = {each: version(p) for each, p in self._parameters.items()}
                raise ConfigError(
                    f"{name} was changed in place or assigned, but under {self._layout.lockstep} "
                    "it is empty outside its module's forward pass. Change it inside "
                    "deepspeed.zero.GatheredParameters(..., modifier_rank=0), change "
                    "trainer.layout.shards()[name].weight and call publish(), or use stage 2."
                )

    def _release(
        self,
        parameter: Tensor,
        release: Callable[..., None],
        param_list: list[Tensor] | None = None,
        has_been_updated: bool = False,
        **options: Any,
    ) -> None:
        if self._in_forward and in_backward():
            self._held[parameter] = None
        if parameter in self._held and (self._in_forward or in_backward()):
            return
        large = [p for p in param_list or [parameter] if self._names.get(p) in self._shards]
        for each in large if self._in_forward or has_been_updated else ():
            self._write_back(self._names[each])
        for each in large:
            if type(each) is Watched:  # the engine's own use of `data` is no edit
                each.__class__ = nn.Parameter  # type: ignore[assignment]
        release(param_list=param_list, has_been_updated=has_been_updated, **options)
        for each in large:
            self._mark_if_absent(each)

    def _mark_if_absent(self, parameter: Any) -> None:
        if type(parameter) is nn.Parameter and _is_absent(parameter):
            parameter.__class__ = _Absent

    def _partition(self, name: str) -> Tensor:
        partition: Tensor = self._parameters[name].ds_tensor.data
        return partition[: len(self._shards[name].weight)]

    def _write_back(self, name: str) -> None:
        parameter, shard = self._parameters[name], self._shards[name]
        if parameter.ds_status != ZeroParamStatus.AVAILABLE or not self.exact:
            return
        self._layout.note_whole(name, parameter)
        partition = self._partition(name)
        if may_be_edited(parameter, shard, partition):
            own = shard.cut(parameter.detach()).to(partition.device)
            if partition.data_ptr() != shard.weight.data_ptr():
                self._changed[name] = (own != partition).any() | self._changed.get(name, False)
            partition.copy_(own)
        # A change from before the gathering is still lost.
        if getattr(parameter, "version_when_gathered", 0) <= self._versions[name]:
            self._versions[name] = version(parameter)


def _is_absent(parameter: Any) -> bool:
    return bool(parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE)
