"""Sums a batch's gradients, with each example's clipped to a greatest norm.

The module is only ever called on one example, under `torch.vmap` or else in a loop. So one example
cannot change another's gradient, whatever the module does with a batch or with its parameters.
Hooks on a batched call, as in Opacus's `GradSampleModule`, must take that on trust.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional

from fl_chain.learning.batches import Batch, Inputs, changed
from fl_chain.learning.examples import Examples
from fl_chain.learning.learner import Learner
from fl_chain.learning.objective import Objective

# The most examples, and the most values of their gradients, that are held at once.
_CHUNK_EXAMPLES, _CHUNK_VALUES = 256, 1 << 24

Named = dict[str, Tensor]
# Gets a dense layer's name, the layer, its input and its output, and returns the output to use.
LayerHook = Callable[[str, nn.Linear, Tensor, Tensor], Tensor]


class Clipper:
    """Gives the clipped sum of gradients for a module in training mode. `trial` is any one example,
    as a batch; it shows which of the quick ways suit the module, and they all give the same sum.

    For a dense layer that sees one row an example, the example's gradient is the outer product of
    two vectors. Its norm and the sum follow from those, so it is never made ("ghost clipping").
    """

    def __init__(
        self, learner: Learner, module: nn.Module, objective: Objective, trial: Batch
    ) -> None:
        self._learner, self._module, self._objective = learner, module, objective
        self._parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self._ghosts: dict[str, nn.Linear] = {}
        self._vectorised = False
        # Collation and padding look at a whole batch, so one example could change another there.
        if not (learner.recipe.collate or learner.padding):
            try:
                self._ghosts = self._find_ghosts(trial)
                self._all_at_once(trial)
                self._vectorised = True
            except Exception:  # vmap cannot take an LSTM, or code that branches on its input
                self._ghosts = {}
        values = sum(parameter.numel() for parameter in self._whole().values())
        self._chunk = min(max(_CHUNK_VALUES // max(values, 1), 1), _CHUNK_EXAMPLES)

    def add_clipped(
        self, totals: list[Tensor], examples: Examples, indices: Tensor, clip: float
    ) -> None:
        """Adds the gradients of the examples at `indices` to `totals`, which has a tensor for each
        trainable parameter. Each example adds a norm of at most `clip`, and nothing if its gradient
        is not finite or it fails: a failure would show that the example was sampled."""
        named = dict(zip(self._parameters, totals, strict=True))
        for chunk in torch.split(indices, self._chunk) if len(indices) else ():
            for gradients in self._gradients(examples, chunk):
                self._add(named, *gradients, clip)

    def _gradients(
        self, examples: Examples, indices: Tensor
    ) -> Iterator[tuple[Named, Named, Named]]:
        """Yields what `_add` takes: once for all these examples if it can, or else for each."""
        if self._vectorised:
            with suppress(Exception):
                yield self._all_at_once(examples.batch(indices))
                return
        for index in indices[:, None]:
            with suppress(Exception):
                found = self._learner.dense_gradients(self._loss({}, *examples.batch(index)))
                yield {n: g[None] for n, g in zip(self._parameters, found, strict=True)}, {}, {}

    @torch.no_grad()
    def _add(self, totals: Named, whole: Named, slopes: Named, rows: Named, clip: float) -> None:
        """`whole` has each example's gradient, by parameter. For each ghost layer, `slopes` has its
        gradient by the layer's output, and `rows` the layer's input."""
        from opacus.grad_sample.linear import compute_linear_norm_sample

        whole, slopes, rows = (
            {name: t.reshape(len(t), -1).float() for name, t in group.items()}
            for group in (whole, slopes, rows)
        )
        norms = [gradients.norm(dim=1) for gradients in whole.values()]
        for name, slope in slopes.items():
            norms += compute_linear_norm_sample(self._ghosts[name], [rows[name]], slope).values()
        factors = (clip / torch.stack(norms).norm(dim=0)).clamp(max=1)
        if not (usable := factors > 0).all():  # left out, as 0 · ∞ would spoil the whole sum
            factors = factors[usable]
            whole, slopes, rows = (
                {name: t[usable] for name, t in group.items()} for group in (whole, slopes, rows)
            )
        for name, gradients in whole.items():
            totals[name] += (factors @ gradients).view(totals[name].shape)
        for name in slopes:
            clipped = slopes[name] * factors[:, None]
            if (weight := totals.get(_within(name, "weight"))) is not None:
                weight.addmm_(clipped.T, rows[name])
            if (bias := totals.get(_within(name, "bias"))) is not None:
                bias += clipped.sum(0)

    def _all_at_once(self, batch: Batch) -> tuple[Named, Named, Named]:
        def loss(whole: Named, shifts: Named, inputs: Inputs, target: Tensor) -> Any:
            rows: Named = {}

            def shifted(name: str, layer: nn.Linear, row: Tensor, output: Tensor) -> Tensor:
                if name in rows or row.numel() != layer.in_features:
                    raise ValueError(f"{name} sees more rows than it did in the trial")
                rows[name] = row
                return output + shifts[name]  # the gradient by a shift is that by the output

            with _hooked(self._ghosts, shifted):
                return self._loss(whole, *changed((inputs, target), lambda t: t[None])), rows

        shifts = {
            n: layer.weight.new_zeros(layer.out_features) for n, layer in self._ghosts.items()
        }
        each = vmap(grad(loss, (0, 1), has_aux=True), (None, None, 0, 0), randomness="different")
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            (whole, slopes), rows = each(self._whole(), shifts, *batch)
        return whole, slopes, rows

    def _loss(self, parameters: Named, inputs: Inputs, target: Tensor) -> Tensor:
        """Returns one example's loss, with `parameters` in place of the module's own. The module
        gets copies of its buffers, so that no example can leave anything in them."""
        state = parameters | {name: b.clone() for name, b in self._module.named_buffers()}

        def call(*arguments: Tensor, **keywords: Tensor) -> Any:
            return functional_call(self._module, state, arguments, keywords)

        outputs = self._learner.forward(call, (inputs, target))
        if self._objective.function != "model":  # torch's losses may refuse a NaN
            outputs = changed(outputs, _without_nan)
        return self._objective.unchecked_loss(outputs, self._learner.caller.moved(target))

    def _whole(self) -> Named:
        """The parameters outside the ghost layers, whose gradients are made whole."""
        return {
            name: parameter
            for name, parameter in self._parameters.items()
            if name.rpartition(".")[0] not in self._ghosts
        }

    def _find_ghosts(self, trial: Batch) -> dict[str, nn.Linear]:
        """Finds the dense layers that are called once, on one row, and whose parameters serve
        nowhere else."""
        named = self._module.named_parameters(remove_duplicate=False)
        names_of = Counter(id(parameter) for _, parameter in named)
        layers = {
            name: layer
            for name, layer in self._module.named_modules()
            if type(layer) is nn.Linear
            and not (layer._forward_hooks or layer._forward_pre_hooks)
            and all(names_of[id(parameter)] == 1 for parameter in layer.parameters())
            and any(parameter.requires_grad for parameter in layer.parameters())
        }
        sizes: dict[str, list[int]] = {name: [] for name in layers}

        def cut_off(name: str, layer: nn.Linear, row: Tensor, _: Tensor) -> Tensor:
            sizes[name].append(row.numel())
            bias = None if layer.bias is None else layer.bias.detach().requires_grad_()
            return functional.linear(row, layer.weight.detach().requires_grad_(), bias)

        with _hooked(layers, cut_off):
            loss = self._loss({}, *trial)
        reached = self._learner.gradients(loss)
        only_here = {n for n, found in zip(self._parameters, reached, strict=True) if found is None}
        return {
            name: layer
            for name, layer in layers.items()
            if sizes[name] == [layer.in_features]
            and {_within(name, n) for n, p in layer.named_parameters() if p.requires_grad}
            <= only_here
        }


@contextmanager
def _hooked(layers: Mapping[str, nn.Linear], hook: LayerHook) -> Iterator[None]:
    def after(name: str, layer: nn.Linear, given: Any, keywords: Any, output: Tensor) -> Tensor:
        return hook(name, layer, given[0] if given else keywords["input"], output)

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(after, name), with_kwargs=True))
        yield


def _within(layer: str, parameter: str) -> str:
    return f"{layer}.{parameter}" if layer else parameter


def _without_nan(part: Any) -> Any:
    return part.where(part == part, 0) if isinstance(part, Tensor) else part
