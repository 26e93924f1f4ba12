"""Splits a model into what a round commits and its frozen base, and joins the two again."""

from dataclasses import replace

from fl_chain.errors import InputError
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Layout, Model, Pin
from fl_chain.protocol.tensor_file import METADATA, Tensors, file_of, header_of, sha256_of
from fl_chain.sharing.blobs import Blob

# In the metadata of a whole model's file: the hash of the committed model that it was joined from.
COMMITTED_KEY = "committed"


def pin_of(base: Tensors) -> Pin:
    parts = file_of(base)
    return Pin(sha256_of(parts).hex(), sum(map(len, parts)))


class WholeModel(Model):
    """A committed model together with its base, which the caller has checked against the pin.

    Its `data` and `hash` are those of the `committed` model, but `tensors` has every name of the
    module's `state_dict()`. It copies none of them.
    """

    def __init__(self, committed: Model, base: Tensors) -> None:
        self.committed, self.base = committed, base
        self.data, self.hash = committed.data, committed.hash
        tensors, layout = dict(committed.tensors), committed.layout
        if committed.is_partial:
            if base.keys() != set(layout.frozen) - tensors.keys():
                raise InputError("the base has other tensors than its model has frozen")
            tensors |= base
            tensors |= {name: tensors[first] for name, first in layout.ties.items()}
        self.tensors = tensors

    @classmethod
    def split(cls, tensors: Tensors, layout: Layout) -> "WholeModel":
        """Makes a first model, whose file leaves out frozen tensors and further tied names."""
        base = {name: tensors[name] for name in layout.frozen}
        own = {n: tensor for n, tensor in tensors.items() if n not in base and n not in layout.ties}
        return cls(Model.of(own, replace(layout, base=pin_of(base) if base else None)), base)

    def moved_by(self, update: Floats, paced_by: Floats | None = None) -> "WholeModel":
        return WholeModel(self.committed.moved_by(update, paced_by), self.base)

    def in_one_piece(self, layout: Layout | None = None) -> Model:
        """Copies all tensors into a model that pins no base, as version 1 committed them."""
        return Model.of(self.tensors, replace(layout or self.layout, base=None))

    def file(self) -> list[Blob]:
        """Returns the parts of a safetensors file that `load_state_dict` takes. Refuses a base that
        has changed since it was checked."""
        if not self.committed.is_partial:
            return [self.data]
        if self.layout.base and pin_of(self.base) != self.layout.base:
            raise InputError("the model's frozen tensors are no longer the ones that it pins")
        metadata = header_of(self.data)[METADATA] | {COMMITTED_KEY: self.hash.hex()}
        return file_of(self.tensors, metadata)
