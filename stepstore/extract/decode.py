"""The decode loop: keep the batch full, run a step, hand it to the writers."""

import gc
import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stepstore.errors import StepstoreError
from stepstore.extract.beams import find_winners
from stepstore.extract.engine import Engine
from stepstore.extract.generation import Ending, Generation
from stepstore.extract.loading import is_out_of_memory
from stepstore.extract.model import Model
from stepstore.extract.operations import Operation
from stepstore.extract.options import Decoding
from stepstore.extract.sampling import choose_tokens
from stepstore.extract.tap import Captured, Tap, Watch
from stepstore.extract.transfer import HostTransfer
from stepstore.store.blocks import BlockWriter

_REPLAY_PASS_BYTES = 256 << 20
log = logging.getLogger("stepstore")


@dataclass(frozen=True)
class Loop:
    """Everything about a decode loop but its model and its prompts."""

    decoding: Decoding
    max_steps: int
    longest_prompt: int
    batch_size: int
    block_size: int = 1
    """Generations join the batch in multiples of this, so that those of one tile advance together."""
    watch: Watch = Watch()  # noqa: RUF009 - frozen
    logits: int | str = "none"
    operations: Sequence[Operation] = ()
    compile: bool = False


class Decoder:
    def __init__(self, model: Model, loop: Loop, after_step: Callable[[list[Generation]], object]) -> None:
        """`after_step` is given the generations that have just ended."""
        self._model, self._loop, self._after_step = model, loop, after_step
        self._ending = Ending(model.tokenizer, model.end_tokens, loop.max_steps, loop.decoding.stop)
        self._transfer = HostTransfer(model.device)
        self._end_tokens = torch.tensor(model.end_tokens, dtype=torch.long, device=model.device)
        self._batch_size = loop.batch_size
        self._can_retry = True
        self._waiting: deque[Generation] = deque()
        self._started: list[Generation] = []
        row_bytes = 4 * (sum(loop.watch.widths.values()) * max(1, len(loop.watch.layers)) + model.identity["vocab"])
        budget = _REPLAY_PASS_BYTES
        if model.device.type == "cuda":
            budget = max(budget, min(4 << 30, torch.cuda.mem_get_info(model.device)[0] // 8))
        self._replay_rows = budget // row_bytes

    def run(self, generations: Iterable[Generation]) -> None:
        source = iter(generations)
        with self._model.generating():
            while not self._attempt(source):
                self._halve_batch()

    def _attempt(self, source: Iterator[Generation]) -> bool:
        """Generate until nothing is left, or until memory runs out."""
        loop = self._loop
        try:
            tap = Tap(self._model.anatomy, self._model.device, loop.watch, loop.operations)
            slots = max(self._batch_size, loop.decoding.beams)
            engine = self._model.engine(tap, slots, loop.longest_prompt + loop.max_steps, compiled=loop.compile)
            with engine.running():
                while self._refill(engine, source):
                    self._step(engine)
        except (RuntimeError, MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
            if not self._can_retry:
                raise StepstoreError(
                    "Out of memory while writing; lower --batch-size, and run the command again."
                ) from error
            if self._batch_size == 1:
                raise StepstoreError(
                    "Out of memory with one prompt at a time; lower --max-new-tokens, or pass --quantize or "
                    "--device auto."
                ) from error
            return False
        return True

    def _halve_batch(self) -> None:
        # Generations keep their tokens and the writers their steps. Only the cache is computed again.
        self._waiting.extendleft(reversed([generation for generation in self._started if not generation.finish_reason]))
        self._started = []
        self._batch_size //= 2
        log.warning("Out of memory; going on with a batch of %d.", self._batch_size)
        gc.collect()
        torch.cuda.empty_cache()

    def _refill(self, engine: Engine, source: Iterator[Generation]) -> bool:
        free, block = self._batch_size - len(engine.active), self._loop.block_size
        has_room = engine.can_refill and self._loop.decoding.beams == 1 and free >= max(block, self._batch_size // 4)
        if has_room or not engine.active:
            room = free // block * block or free
            self._can_retry = False  # an error that passes through the source ends it
            self._waiting.extend(itertools.islice(source, max(0, room - len(self._waiting))))
            self._can_retry = True
            joining = [self._waiting.popleft() for _ in range(min(room, len(self._waiting)))]
            self._started = [*engine.active, *joining]
            if self._loop.decoding.beams > 1:
                self._search(engine, [generation for generation in joining if generation.forced is None])
            if joining:
                engine.admit(joining)
        return bool(engine.active)

    def _search(self, engine: Engine, generations: list[Generation]) -> None:
        at_once = max(1, self._batch_size // self._loop.decoding.beams)
        for start in range(0, len(generations), at_once):
            find_winners(engine, generations[start : start + at_once], self._loop.decoding, self._ending)

    def _step(self, engine: Engine) -> None:
        active = engine.active
        window = max(1, self._replay_rows // len(active))
        counts = [1 if g.forced is None else min(window, len(g.forced) - len(g.tokens)) for g in active]
        captured = engine.advance(counts)
        logits = captured.pop("logits").to(self._model.device)
        if active[0].forced is None:
            tokens = choose_tokens(logits, active, self._loop.decoding)
        else:
            given = [token for g, n in zip(active, counts, strict=True) for token in g.fed(g.position + 1, n)]
            tokens = torch.tensor(given, device=logits.device)
        summary = self._summarise(logits, tokens, captured.pop("final"))
        values, ready = self._transfer.start(captured | self._kept_logits(logits))
        values |= dict(zip(summary, torch.stack(list(summary.values())).cpu().numpy(), strict=True))
        values["token"] = tokens.cpu().numpy()
        self._can_retry = False  # until every writer has this step, going on would leave a hole
        self._accept(active, counts, values, ready)
        self._can_retry = True
        self._after_step([generation for generation in active if generation.finish_reason])
        engine.drop_finished()

    def _summarise(self, logits: Tensor, tokens: Tensor, final: Tensor) -> Captured:
        total, chosen = logits.logsumexp(-1), logits.gather(1, tokens[:, None])[:, 0]
        return {
            "token_logit": chosen,
            "token_logprob": chosen - total,
            "end_prob": (logits[:, self._end_tokens] - total[:, None]).exp().sum(-1),
            "norm_scale": self._model.readout.norm.divisor(final),
        }

    def _kept_logits(self, logits: Tensor) -> Captured:
        if isinstance(self._loop.logits, str):
            return {"logits": logits} if self._loop.logits == "full" else {}
        best = logits.topk(self._loop.logits)
        return {"top_logit": best.values, "top_token": best.indices}

    def _accept(
        self, active: list[Generation], counts: list[int], values: dict[str, np.ndarray], ready: Callable[[], object]
    ) -> None:
        is_finite = np.isfinite(values["token_logprob"]) & np.isfinite(values["norm_scale"])
        accepted: dict[BlockWriter, list[tuple[int, int, int]]] = defaultdict(list)
        for generation, first, count in zip(active, itertools.accumulate(counts, initial=0), counts, strict=False):
            for row in range(first, first + count):
                if not is_finite[row]:
                    generation.finish("nonfinite", self._ending)
                    break
                if generation.writer:
                    accepted[generation.writer].append((row, generation.prompt, len(generation.tokens)))
                generation.logprob += float(values["token_logprob"][row])
                generation.accept(int(values["token"][row]), self._ending)
            if generation.writer and generation.finish_reason:
                accepted[generation.writer] += []
                generation.writer.end(generation.prompt, generation.text, generation.char_end, generation.finish_reason)
        for writer, steps in accepted.items():
            if steps:
                rows, prompts, step = np.array(steps).T
                writer.add(values, rows, prompts, step, ready)
            writer.flush()
        # torch's CPU threads spin while they wait for each other, so compressing beside them is slower than between.
        if self._model.device.type == "cpu":
            for writer in accepted:
                writer.wait_for_tiles()
