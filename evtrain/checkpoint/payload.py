"""What one rank writes: mappings of state as a JSON document, and the tensors that were in them."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from evtrain.checkpoint.values import Encoder
from evtrain.distributed.regions import Region

_LARGE_BYTES = 2**16


class Payload:
    """`summary` goes in the manifest. `owned` says which parts of which parameters it stores.

    `frozen` names the parameters that are not expected to change.
    """

    def __init__(
        self, summary: dict[str, Any], owned: Mapping[str, Region], frozen: Collection[str] = ()
    ) -> None:
        self.summary, self._owned, self._frozen = summary, owned, frozen
        self.document: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        # For the tensors that are pieces of a larger one.
        self.regions: dict[str, Region] = {}
        # The keys of tensors that may well be the same at the next save.
        self.steady: set[str] = set()
        # The keys of values that could not be stored.
        self.skipped: list[str] = []

    def add(self, section: str, state: Any, written: bool = True) -> Any:
        """Returns the JSON. If another rank writes the section, only this one's pieces are kept."""
        encoder = Encoder(section)
        encoded = encoder.encode(state)
        self.skipped += encoder.skipped
        for prefix, pieces in encoder.sharded.items():
            for name, piece in pieces.items():
                self.add_piece(f"{prefix}/{name}", name, piece)
        if written:
            self.document[section] = encoded
            self.tensors |= encoder.tensors
            # Quantised weights are often buffers. Running statistics are small.
            self.steady |= {k for k, t in encoder.tensors.items() if t.nbytes >= _LARGE_BYTES}
        return encoded

    def add_piece(self, key: str, parameter: str, piece: Tensor) -> None:
        """A tensor that is divided among the ranks as that parameter is."""
        if parameter in self._owned and piece.numel():
            self.tensors[key], self.regions[key] = piece.detach(), self._owned[parameter]
            if parameter in self._frozen:
                self.steady.add(key)
