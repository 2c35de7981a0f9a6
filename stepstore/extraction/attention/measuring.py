"""Finding out how each layer scores its queries against its keys, by watching the packed engine."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from stepstore.extraction.attention.kernel import Attend, Kernel, Scoring
from stepstore.extraction.attention.kv_cache import KVCache
from stepstore.extraction.generations.generation import Feed
from stepstore.extraction.model.anatomy import Anatomy
from stepstore.store.format.attributes import Json


class MeasuringKernel(Kernel):
    """Runs another kernel, and notes what each layer of the latest forward pass gave to it."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self.key_dtype = kernel, kernel.key_dtype

    def prepare(self, cache: KVCache, feeds: Sequence[Feed]) -> Attend:
        attend = self._kernel.prepare(cache, feeds)
        self._widths: list[tuple[int, int]] = []
        self.scorings: list[Json] = []
        """For each layer, the numbers that turn its queries and keys into attention patterns."""

        def noting(query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
            self._widths.append((query[0].numel(), keys[:, 0].numel()))
            scale = float(scoring.scale or query.shape[-1] ** -0.5)
            sinks = None if scoring.sinks is None else scoring.sinks.float().cpu().tolist()
            self.scorings.append({"scale": scale, "window": scoring.window, "softcap": scoring.softcap, "sinks": sinks})
            return attend(query, keys, values, scoring)

        return noting

    def with_widths(self, anatomy: Anatomy) -> Anatomy:
        """Return the anatomy with the widths of each layer's queries and keys."""
        pairs = zip(anatomy.layers, self._widths, strict=True)
        return replace(anatomy, layers=[replace(layer, query_units=q, key_units=k) for layer, (q, k) in pairs])
