"""Finding a model's layers and sublayers by watching one forward pass.

No module is looked up by name. The attention and the MLP of a layer are the two modules whose outputs add up to the
change of the residual stream, so this works for model families that we have never seen.
"""

import functools
import itertools
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stepstore.errors import StepstoreError, first_line
from stepstore.store.format.sites import ModelSizes

TRACE_TOKENS = 8


def unsupported(reason: str) -> StepstoreError:
    """Return the error that refuses a model."""
    return StepstoreError(f"This model cannot be recorded exactly: {reason}; docs/models.md lists those that can.")


def main_tensor(output: Any) -> Any:
    """Return a module's main output. Some modules return it alone, and others first in a tuple."""
    return output[0] if isinstance(output, tuple | list) and output else output


@dataclass(frozen=True)
class Call:
    """Copies of one module's input and output, as (token, unit). Each is None if it has no vector for each token."""

    input: Tensor | None
    output: Tensor | None
    returns_tuple: bool


@dataclass(frozen=True)
class Trace:
    """What one plain forward pass over a few tokens showed. It is the reference for all later checks."""

    ids: list[int]
    logits: Tensor
    calls: dict[nn.Module, Call]
    """The modules that ran exactly once, in the order in which they finished."""


def _rows(value: Any) -> Tensor | None:
    is_per_token = isinstance(value, Tensor) and value.ndim > 1 and value.shape[:-1].numel() == TRACE_TOKENS
    return value.reshape(TRACE_TOKENS, -1).to("cpu", copy=True) if is_per_token and value.is_floating_point() else None


def plain_logits(module: Any, ids: list[int]) -> Tensor:
    """Return the logits of one forward pass without a cache, in float32 on the CPU."""
    logits: Tensor = module(input_ids=torch.tensor([ids], device=module.device), use_cache=False).logits
    return logits[0].float().cpu()


def trace_forward(module: Any, vocabulary: int) -> Trace:
    """Run the model on a few fixed tokens, and note what goes into and comes out of every module."""
    inputs: dict[nn.Module, Tensor | None] = {}
    calls: dict[nn.Module, Call] = {}
    counts: Counter[nn.Module] = Counter()

    def before(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs[part] = _rows(args[0] if args else kwargs.get("hidden_states"))

    def after(part: nn.Module, _: object, output: Any) -> None:
        counts[part] += 1
        calls[part] = Call(inputs[part], _rows(main_tensor(output)), isinstance(output, tuple | list))

    ids = [(263 + 97 * i * i) % vocabulary for i in range(TRACE_TOKENS)]
    with ExitStack() as hooks:
        for part in module.modules():
            hooks.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(after))
        logits = plain_logits(module, ids)
    if not logits.isfinite().all():
        raise StepstoreError(
            f"The model's logits are not finite in {module.dtype}; use `ModelSpec(dtype='float32')` or bfloat16."
        )
    return Trace(ids, logits, {part: call for part, call in calls.items() if counts[part] == 1})


@dataclass(frozen=True)
class Layer:
    """The modules of one transformer layer that the sites are hooked on, and the layer's sizes."""

    module: nn.Module
    """The whole transformer layer, which maps the residual stream to itself."""
    attention: nn.Module
    """The module whose output, times the residual multiplier, is `attn_out`. In a post-norm model it is the norm."""
    mlp: nn.Module
    """The module whose output, times the residual multiplier, is `mlp_out`."""
    projection: nn.Module
    """The attention output projection, whose input is `head_out`."""
    down_projection: nn.Module | None
    """The module whose input is `mlp_hidden`. It is None in a mixture of experts."""
    extra: nn.Module | None
    """The module whose output is `layer_embed`, a third term that only a few models have."""
    stream_scale: float
    """The factor on the whole residual stream at the end of the layer. It is 1 in most models."""
    is_post_norm: bool
    n_heads: int
    head_units: int
    neurons: int
    returns_tuple: bool
    queries: nn.Module = field(default_factory=nn.Identity)
    """A module of ours, through which the packed engine passes the queries after any rotation and norm."""
    keys: nn.Module = field(default_factory=nn.Identity)
    query_units: int = 0
    """This and `key_units` are known only once the packed engine has run."""
    key_units: int = 0


@dataclass(frozen=True)
class Anatomy:
    """The parts of a model that recording and editing need."""

    layers: list[Layer]
    width: int
    multiplier: float
    """The factor on each sublayer's output before it is added to the residual stream. It is 1 in most models."""
    final_norm: nn.Module
    unembedding: nn.Module
    dtype: torch.dtype
    """The narrowest type that holds every site exactly. Some 16-bit models keep their stream in float32."""

    def sizes(self) -> ModelSizes:
        return ModelSizes(
            n_layers=len(self.layers),
            width=self.width,
            n_heads=[layer.n_heads for layer in self.layers],
            head_units=[layer.head_units for layer in self.layers],
            neurons=[layer.neurons for layer in self.layers],
            has_layer_embed=all(layer.extra is not None for layer in self.layers),
            query_units=[layer.query_units for layer in self.layers if layer.query_units],
            key_units=[layer.key_units for layer in self.layers if layer.key_units],
        )


def find_anatomy(module: Any, trace: Trace) -> Anatomy:
    """Identify the layers, the final norm and the unembedding. Refuse a model whose parts do not add up."""
    config = module.config.get_text_config()
    layer_modules = _find_layer_modules(module, config, trace)
    multiplier = float(getattr(config, "residual_multiplier", 1.0))
    layers = [
        _find_layer(index, layer_module, trace, config, multiplier) for index, layer_module in enumerate(layer_modules)
    ]
    for index, (earlier, later) in enumerate(itertools.pairwise(layer_modules)):
        if not _same(trace.calls[earlier].output, trace.calls[later].input):
            raise unsupported(f"the residual stream changes between layers {index} and {index + 1}")
    final = trace.calls[layer_modules[-1]].output
    order = list(trace.calls)
    norms = [part for part in order[order.index(layer_modules[-1]) + 1 :] if _same(trace.calls[part].input, final)]
    unembedding = module.get_output_embeddings()
    if final is None or not norms or unembedding not in trace.calls:
        raise unsupported("no final norm and unembedding follow its last layer")
    if not _same(trace.calls[norms[0]].output, trace.calls[unembedding].input):
        raise unsupported("something stands between its final norm and its unembedding")
    return Anatomy(layers, final.shape[1], multiplier, norms[0], unembedding, _site_dtype(layers, trace))


def _site_dtype(layers: list[Layer], trace: Trace) -> torch.dtype:
    parts = [part for each in layers for part in (each.module, each.attention, each.mlp, each.projection)]
    parts += [layer.down_projection for layer in layers if layer.down_projection]
    seen = [values for part in parts for values in (trace.calls[part].input, trace.calls[part].output)]
    return functools.reduce(torch.promote_types, [values.dtype for values in seen if values is not None])


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and a.shape == b.shape and torch.equal(a.float(), b.float())


def _find_layer_modules(module: nn.Module, config: Any, trace: Trace) -> list[nn.Module]:
    try:
        n_layers = config.num_hidden_layers
    except AttributeError as error:
        raise unsupported(first_line(error)) from error
    for part in module.modules():
        if isinstance(part, nn.ModuleList) and len(part) == n_layers and all(each in trace.calls for each in part):
            return list(part)
    raise unsupported(f"it has no list of {n_layers} layers that each run once")


def _find_layer(index: int, layer_module: nn.Module, trace: Trace, config: Any, multiplier: float) -> Layer:
    entering, leaving = trace.calls[layer_module].input, trace.calls[layer_module].output
    if entering is None or leaving is None or entering.shape != leaving.shape:
        raise unsupported(f"layer {index} does not map the residual stream to itself")
    inside = set(layer_module.modules()) - {layer_module}
    wrapped = {inner for part in inside if is_adapted(part) for inner in part.modules() if inner is not part}
    outputs = {
        part: call.output
        for part, call in trace.calls.items()
        if part in inside and part not in wrapped and call.output is not None and call.output.shape == leaving.shape
    }
    scale = float(getattr(layer_module, "layer_scalar", 1.0))
    scaled = {part: output.double() * multiplier for part, output in outputs.items()}
    terms = _find_terms(scaled, entering, leaving, scale, 2)
    if terms is None and getattr(config, "hidden_size_per_layer_input", None):
        terms = _find_terms(scaled, entering, leaving, scale, 3)
    if terms is None:
        raise unsupported(
            f"in layer {index}, no attention term and MLP term add up to the change of the stream"
            " (a state-space model such as Mamba has neither)"
        )
    projection, down_projection = (_matrix_behind(term, outputs, trace) for term in terms[:2])
    head_out = trace.calls[projection].input if projection else None
    if projection is None or head_out is None:
        raise unsupported(f"layer {index} has no attention output projection")
    hidden = trace.calls[down_projection].input if down_projection else None
    return Layer(
        layer_module,
        terms[0],
        terms[1],
        projection,
        down_projection,
        extra=terms[2] if len(terms) > 2 else None,
        stream_scale=scale,
        is_post_norm=not _same(outputs[projection], outputs[terms[0]]),
        n_heads=_count_heads(config, index, head_out.shape[1]),
        head_units=head_out.shape[1],
        neurons=0 if hidden is None else hidden.shape[1],
        returns_tuple=trace.calls[layer_module].returns_tuple,
    )


def _find_terms(
    terms: dict[nn.Module, Tensor], entering: Tensor, leaving: Tensor, scale: float, count: int
) -> tuple[nn.Module, ...] | None:
    """Find the modules whose outputs add up to the change of the stream across a layer, before `scale` acts on it.

    A wrapper and its last child give the same output. The wrapper finishes later, so taking the last match prefers it.
    """
    precision, found = torch.finfo(leaving.dtype), None
    for parts in itertools.combinations(terms, count):
        summands = torch.stack([entering.double(), *(terms[part] for part in parts)]) * scale
        # The comparison is unit by unit, since a few huge units would hide a wrong pair in any overall norm.
        rounding = count * precision.eps * summands.abs().sum(0) + precision.tiny
        if ((summands.sum(0) - leaving.double()).abs() <= rounding).all():
            found = parts
    return found


def is_adapted(part: nn.Module) -> bool:
    """Tell whether a module is peft's wrapper around a matrix."""
    return hasattr(part, "base_layer")


def _matrix_behind(term: nn.Module, outputs: dict[nn.Module, Tensor], trace: Trace) -> nn.Module | None:
    """Return the linear module that produces a term, directly or through a norm. Return None if there is none."""
    order = list(outputs)
    for part in reversed(order[: order.index(term) + 1]):
        if isinstance(part, nn.Linear | Conv1D) or is_adapted(part):
            fits = _same(outputs[part], outputs[term]) or _same(outputs[part], trace.calls[term].input)
            return part if fits else None
    return None


def _count_heads(config: Any, index: int, head_units: int) -> int:
    kind = (getattr(config, "layer_types", None) or {index: "attention"})[index]
    if kind == "linear_attention":
        n_heads = getattr(config, "linear_num_value_heads", 1)
    else:
        # A convolution layer counts as one head.
        n_heads = getattr(config, "num_attention_heads", 1) if "attention" in kind else 1
    return int(n_heads) if head_units % n_heads == 0 else 1
