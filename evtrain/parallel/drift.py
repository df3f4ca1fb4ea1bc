"""Finding a forward pass that changes its weights by the batch, and so differently on each rank."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from evtrain.distributed.mesh import Mesh
from evtrain.errors import ConfigError

_CHECKED_WINDOWS = 3
_INTEGERS = {1: torch.int8, 2: torch.int16}


def checksum(tensor: Tensor) -> Tensor:
    """The sum of the entries' bits. It is exact, and copies no contiguous tensor."""
    integer = _INTEGERS.get(tensor.element_size(), torch.int32)
    return tensor.detach().flatten().contiguous().view(integer).sum(dtype=integer)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor, and not a sparse or quantised one."""
    return type(tensor.detach()) is Tensor and tensor.layout == torch.strided


def renormalises(module: nn.Module) -> bool:
    """Whether it is an embedding that limits the norm of each row that it reads."""
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None


class Drift:
    """Compares the ranks' whole weights in the first windows of a run.

    If a forward pass changed a weight differently on each rank, each would keep its own shard of
    its own result, and the weight would be a patchwork.
    """

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._world = mesh.world
        self.windows_left = _CHECKED_WINDOWS if mesh.data_size > 1 else 0
        self._sums: dict[str, Tensor] = {}
        self._firsts: dict[str, Tensor] = {}
        # A row is limited whenever it is read, so it does not matter where that was done before.
        self._exempt = {f"{n}.weight" for n, m in model.named_modules() if renormalises(m)}

    def note(self, name: str, whole: Tensor, apart: bool = False) -> None:
        """Note a use of a whole weight.

        With `apart`, the ranks may use it different numbers of times, so only the first use counts.
        """
        if not self.windows_left or name in self._exempt or not is_plain(whole):
            return
        if not apart:
            self._sums[name] = 31 * self._sums.get(name, 0) + checksum(whole)
        elif name not in self._firsts:
            self._firsts[name] = checksum(whole)

    @contextmanager
    def noting_changes(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Note those of the weights that change inside."""
        before = {name: checksum(each) for name, each in weights.items() if is_plain(each)}
        yield
        for name, total in before.items():
            if checksum(weights[name]) != total:
                self.note(name, weights[name])

    def clear(self) -> None:
        self._sums, self._firsts = {}, {}

    def check(self) -> None:
        """Raise a ConfigError if the ranks have noted different weights. Call it on all ranks."""
        if not self.windows_left:
            return
        own = {(name, int(total)) for name, total in self._sums.items()}
        first = {(name, int(total)) for name, total in self._firsts.items()}
        sums, firsts = zip(*self._world.distinct("comparing weights", (own, first)), strict=True)
        differing = [name for name, _ in set.union(*sums) - set.intersection(*sums)]
        versions = Counter(name for name, _ in set.union(*firsts))
        differing += [name for name, count in versions.items() if count > 1]
        if differing:
            raise ConfigError(
                f"{min(differing)} differs between the ranks after the forward pass, so no "
                "update was made. Change a weight in the same way on every rank: combine what it "
                "takes from the batch with evtrain.world().reduce(), or set it before training."
            )
        self.windows_left -= 1
