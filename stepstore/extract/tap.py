"""The hooks that edit and record a forward pass. They never wait for the device."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepstore.extract.anatomy import Anatomy, main_tensor
from stepstore.extract.generation import Generation
from stepstore.extract.operations import NEUTRAL, Operation, Positions
from stepstore.store.layout import site_width

Captured = dict[str, Tensor]
Operands = dict[tuple[str, int], list[tuple[str, Tensor]]]


@dataclass(frozen=True)
class Feed:
    """Consecutive positions of one generation in a forward pass."""

    generation: Generation
    start: int
    count: int
    offset: int
    """Where the first of them lies among the pass's flattened tokens."""


@dataclass(frozen=True)
class Watch:
    """What a tap records."""

    widths: Mapping[str, int] = field(default_factory=dict)
    """The width of each site, and of `edit`."""
    layers: Sequence[int] = ()
    edit_layers: Sequence[int] = ()


def _apply(kind: str, x: Tensor, operand: Tensor) -> Tensor:
    if kind == "multiply":
        return x * operand
    if kind == "add":
        return x + operand
    if kind == "replace":
        return torch.where(operand.isnan(), x, operand)
    return x - (x * operand).sum(-1, keepdim=True) * operand


def _with_main(output: Any, tensor: Tensor) -> Any:
    return (tensor, *output[1:]) if isinstance(output, tuple | list) else tensor


class Tap:
    def __init__(self, anatomy: Anatomy, device: torch.device, watch: Watch, operations: Sequence[Operation]) -> None:
        self._anatomy, self.device, self._watch, self._operations = anatomy, device, watch, operations
        self._columns = {layer: column for column, layer in enumerate(watch.layers)}
        self._sizes = anatomy.sizes()
        self._stream = torch.empty(0)
        self.buffers: Captured = {}
        """(token, layer, unit) or (token, unit) for each array. Empty while a prompt is read."""
        self.operands: Operands = {}

    def begin(self, feeds: Sequence[Feed], n_tokens: int, *, record: bool) -> None:
        self.buffers = self.new_buffers(n_tokens) if record else {}
        self.operands = self.new_operands(feeds, n_tokens)

    def new_buffers(self, n_tokens: int) -> Captured:
        # Fresh for every pass, so that the writer can keep them. On a GPU, torch's allocator recycles the memory.
        shapes: dict[str, tuple[int, ...]] = {"final": (n_tokens, self._anatomy.width)}
        is_ragged = len({(layer.head_units, layer.neurons) for layer in self._anatomy.layers}) > 1
        for name, width in self._watch.widths.items():
            depth = {"embed": (), "edit": (len(self._watch.edit_layers),)}.get(name, (len(self._columns),))
            shapes[name] = (n_tokens, *depth, width)
        sizes = [math.prod(shape) for shape in shapes.values()]
        # NumPy asks the kernel for huge pages, which spares a CPU most of its page faults.
        is_cpu = self.device.type == "cpu"
        memory = (
            torch.from_numpy(np.empty(sum(sizes), np.float32))
            if is_cpu
            else torch.empty(sum(sizes), device=self.device)
        )
        buffers = {name: part.view(shapes[name]) for name, part in zip(shapes, memory.split(sizes), strict=True)}
        for name in buffers.keys() & ({"edit", "head_out", "mlp_hidden"} if is_ragged else {"edit"}):
            buffers[name].zero_()
        return buffers

    def new_operands(self, feeds: Sequence[Feed], n_tokens: int, *, keep_idle: bool = False) -> Operands:
        """For each edited place, (token, unit) operands that are neutral wherever an operation does not apply."""
        touched: dict[Operation, list[tuple[Generation, int, int]]] = defaultdict(list)
        for feed in feeds:
            first = feed.start - len(feed.generation.input_ids) + 1
            for operation in feed.generation.operations:
                steps = range(max(first, operation.start), min(first + feed.count, operation.stop))
                touched[operation] += [(feed.generation, step, feed.offset + step - first) for step in steps]
        operands: Operands = defaultdict(list)
        for operation in self._operations:
            if touched[operation] or keep_idle:
                operand = self._operand(operation, touched[operation], n_tokens)
                operands[operation.site, operation.layer].append((operation.kind, operand))
        return dict(operands)

    def _operand(self, operation: Operation, tokens: list[tuple[Generation, int, int]], n_tokens: int) -> Tensor:
        width = site_width(self._sizes, operation.site, operation.layer)
        operand = torch.full((n_tokens, width), NEUTRAL[operation.kind], device=self.device)
        if tokens:
            generations, steps, places = zip(*tokens, strict=True)
            values = operation.operand
            if callable(values):
                prompts = np.array([generation.prompt for generation in generations])
                values = values(Positions(prompts, np.array(steps), lambda: [g.text_before(s) for g, s, _ in tokens]))
            operand[list(places)] = torch.tensor(values[..., :width], dtype=torch.float32, device=self.device)
        return operand

    @contextmanager
    def attached(self) -> Iterator[None]:
        edited = {(operation.site, operation.layer) for operation in self._operations}

        def wanted(index: int, *sites: str) -> bool:
            recorded = self._watch.widths if index in self._columns else {}
            return any(site in recorded or (site, index) in edited for site in sites)

        layers = self._anatomy.layers
        with ExitStack() as stack:

            def after(part: nn.Module, hook: Callable[..., Any], index: int) -> None:
                stack.enter_context(part.register_forward_hook(partial(hook, index)))

            stack.enter_context(layers[0].block.register_forward_pre_hook(self._on_embed, with_kwargs=True))
            for index, layer in enumerate(layers):
                for site, part in (("head_out", layer.projection), ("mlp_hidden", layer.down_projection)):
                    if part is not None and wanted(index, site):
                        stack.enter_context(part.register_forward_pre_hook(partial(self._on_input, site, index)))
                if wanted(index, "attn_out", "resid_mid"):
                    after(layer.attention, self._on_attention, index)
                if wanted(index, "mlp_out"):
                    after(layer.mlp, self._on_mlp, index)
                after(layer.block, self._on_block, index)
            yield

    def _edited(self, site: str, index: int, x: Tensor) -> Tensor:
        for kind, operand in self.operands.get((site, index), ()):
            x = _apply(kind, x, operand.to(x.device).view(x.shape)).to(x.dtype)
        return x

    def _record(self, site: str, index: int, x: Tensor) -> None:
        if site in self.buffers and index in self._columns:
            width = x.shape[-1]
            self.buffers[site][:, self._columns[index], :width].copy_(x.reshape(-1, width))

    def _record_edit(self, index: int, before: Tensor, after: Tensor) -> None:
        if "edit" in self.buffers:
            added = (after.float() - before.float()).reshape(-1, self._anatomy.width)
            self.buffers["edit"][:, self._watch.edit_layers.index(index)].add_(added.to(self.device))

    def _on_embed(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        self._stream = x = self._edited("embed", 0, args[0] if args else kwargs["hidden_states"])
        if "embed" in self.buffers:
            self.buffers["embed"].copy_(x.reshape(-1, self._anatomy.width))
        return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": x})

    def _on_input(self, site: str, index: int, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x = self._edited(site, index, args[0])
        self._record(site, index, x)
        return (x, *args[1:])

    def _term(self, site: str, index: int, output: Tensor) -> tuple[Tensor, Tensor]:
        """A sublayer's edited output, and what the block will add to the stream for it."""
        multiplier = self._anatomy.multiplier
        if multiplier == 1:
            output = term = self._edited(site, index, output)
        else:
            term = output * multiplier
            if (site, index) in self.operands:
                edited = self._edited(site, index, term)
                output = torch.where(edited == term, output, edited / multiplier)
                term = output * multiplier
        self._record(site, index, term)
        return output, term

    def _on_attention(self, index: int, _: nn.Module, __: object, output: Any) -> Any:
        result, term = self._term("attn_out", index, main_tensor(output))
        is_edited = ("resid_mid", index) in self.operands
        if is_edited or "resid_mid" in self.buffers:
            # No module is handed this stream for keeps, so it is formed here and edited through the attention term.
            entering = self._stream.to(term.device).view(term.shape)
            middle = entering + term
            if is_edited:
                plain, target, multiplier = middle, self._edited("resid_mid", index, middle), self._anatomy.multiplier
                result = torch.where(target == plain, result, (target - entering) / multiplier)
                middle = entering + result * multiplier
                self._record_edit(index, plain, middle)
            self._record("resid_mid", index, middle)
        return _with_main(output, result)

    def _on_mlp(self, index: int, _: nn.Module, __: object, output: Any) -> Any:
        return _with_main(output, self._term("mlp_out", index, main_tensor(output))[0])

    def _on_block(self, index: int, _: nn.Module, __: object, output: Any) -> Any:
        plain = main_tensor(output)
        self._stream = x = self._edited("resid_post", index, plain)
        if x is not plain:
            self._record_edit(index, plain, x)
        self._record("resid_post", index, x)
        if self.buffers and index == len(self._anatomy.layers) - 1:
            self.buffers["final"].copy_(x.reshape(-1, self._anatomy.width))
        return _with_main(output, x)
