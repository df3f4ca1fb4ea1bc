"""What loading changes in a model at once: its ties, its dtypes, and tensors that have memory."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain import ConfigError
from evtrain.torch_internals import without_weak_references
from evtrain_plugins.pretrained import adapters, library
from evtrain_plugins.pretrained.files import Stored
from evtrain_plugins.pretrained.matching import Slot


def untie(root: nn.Module, sources: dict[Slot, Stored], optimizers: Sequence[Optimizer]) -> None:
    """Tied weights that are stored with different values come apart, as in `from_pretrained`.

    Flan-T5 depends on that: its config ties the head to the embedding.
    """
    sharing: dict[int, list[Slot]] = defaultdict(list)
    for slot in sources:
        sharing[id(slot.tensor)].append(slot)
    for first, *others in sharing.values():
        tensor, kept = first.tensor, {sources[first]: first.tensor}
        for slot in others:
            found = sources[slot]
            same = next((each for each in kept if _are_equal(each, found)), None)
            if same is None:
                kept[found] = _untied_copy(tensor, optimizers, slot.key)
            setattr(slot.module, slot.key, kept[same or found])
        if len(kept) > 1:
            library.forget_broken_ties(root, adapters.skeleton(root))


def _are_equal(one: Stored, other: Stored) -> bool:
    return one is other or torch.equal(one.read(), other.read())


def _untied_copy(tensor: Tensor, optimizers: Sequence[Optimizer], key: str) -> Tensor:
    """A new tensor like this one, which is trained as this one is."""
    if adapters.whole_shape(tensor) != tensor.shape:
        raise ConfigError(
            "The model ties weights that are stored with different values, and is already "
            'sharded. Build it under `with torch.device("meta")`, so that they can be untied.'
        )
    if not isinstance(tensor, nn.Parameter):
        return torch.empty_like(tensor)
    new = nn.Parameter(torch.empty_like(tensor), tensor.requires_grad)
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if any(tensor is each for each in group["params"]):
            group["params"].append(new)
            group.get("param_names", []).append(f"untied {key}")
    return new


def keep_in_float32(root: nn.Module, names: dict[Slot, list[str]]) -> None:
    is_kept = library.kept_in_float32(root)
    for slot, (name, *_) in names.items():
        tensor = slot.tensor
        if is_kept(name) and tensor.is_floating_point() and not hasattr(tensor, "ds_shape"):
            tensor.data = tensor.data.float()


@torch.no_grad()
def load_real(model: nn.Module, sources: dict[Slot, Stored]) -> bool:
    """Load the tensors that are not on the meta device, and say whether there were any."""
    real = {slot.tensor: found for slot, found in sources.items() if not slot.tensor.is_meta}
    for tensor, found in real.items():
        with _whole([tensor]):
            tensor.copy_(found.read())
    configs = adapters.configs_of(model)
    for layer in filter(adapters.is_tuner_layer, model.modules()):
        base = set(layer.get_submodule("base_layer").parameters())
        own: set[Tensor] = {each for each in layer.parameters() if each not in base}
        if not real.keys() & base:
            continue
        with _whole(list(layer.parameters())):
            # In ZeRO-3's context peft initialised empty tensors, so lora_B is not zero.
            if any(hasattr(tensor, "ds_shape") for tensor in own) and not real.keys() & own:
                adapters.reset_lora(layer, configs)
            is_new = adapters.is_untrained(layer)
            adapters.recompute_from_base(layer, real.keys() & own if is_new else own)
    return bool(real)


def move_to_meta(model: nn.Module, sources: dict[Slot, Stored]) -> None:
    """In a model that is partly on the meta device, move all stored tensors there.

    Initialisers have yet to run, and would write over them. Such a mix is no rarity, since
    `torch.Tensor(size)` ignores the meta device.
    """
    if not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        return
    for slot in sources:
        if not (tensor := slot.tensor).is_meta and not hasattr(tensor, "ds_shape"):
            empty = torch.empty_like(tensor, device="meta")
            if isinstance(tensor, nn.Parameter):
                empty = nn.Parameter(empty, tensor.requires_grad)
            vars(empty).update(vars(tensor))
            with without_weak_references(slot.module):
                torch.utils.swap_tensors(tensor, empty)


def _whole(tensors: list[Any]) -> AbstractContextManager[Any]:
    """Parameters that were built in ZeRO-3's context are shards already."""
    if not any(hasattr(tensor, "ds_shape") for tensor in tensors):
        return nullcontext()
    gathered = sys.modules["deepspeed"].zero.GatheredParameters
    return gathered(tensors, modifier_rank=0)  # type: ignore[no-any-return]
