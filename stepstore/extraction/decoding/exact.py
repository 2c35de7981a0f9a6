"""Searching for texts of an exact number of words that end in a whole sentence. docs/control.md has the method.

Like beam search, this only finds the winning texts, which are then replayed and recorded.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from stepstore.extraction.decoding.endings import (
    FIRST_DRAFT,
    ROUNDS,
    Draft,
    EndingSearch,
    Outlook,
    Round,
    repeat_penalties,
)
from stepstore.extraction.decoding.sampling import RepetitionPenalty, choose_tokens
from stepstore.extraction.engines.base import Engine
from stepstore.extraction.engines.runner import Model
from stepstore.extraction.generations.generation import Ending, Generation
from stepstore.extraction.model.devices import upload
from stepstore.extraction.options import Decoding

_CANDIDATES = 16
_TOKENS_READ_ALONE = 24
_Row = tuple[EndingSearch, Draft]


class ExactSearch:
    """Chooses the tokens of generations that have `target_words`, on an engine that is empty.

    `has_room` tells whether some generations can share a batch.
    """

    def __init__(
        self,
        model: Model,
        engine: Engine,
        decoding: Decoding,
        ending: Ending,
        has_room: Callable[[Sequence[Generation]], bool],
    ) -> None:
        self._engine, self._decoding, self._ending, self._has_room = engine, decoding, ending, has_room
        self._vocabulary = known = model.vocabulary
        self._end, ends = next(iter(ending.end_tokens)), list(ending.end_tokens)
        on_device = partial(upload, device=model.device, dtype=torch.long)
        self._stops, self._breaking_stops = on_device(known.stops), on_device(known.breaking_stops)
        self._bare_stops = on_device(sorted({*known.stops} - {*known.breaking_stops}))
        self._breaks = on_device(sorted({*known.line_breaks, *ends}))
        self._banned = on_device([*ends, *(token for token in ending.special_texts if token < len(known.texts))])
        self._banned_near_target = on_device([*known.stops, *known.ellipses, *known.line_breaks])

    def run(self, generations: Sequence[Generation]) -> None:
        """Set each generation's forced tokens to the best text that is found for it."""
        searches, drafts = [], []
        for generation, text in zip(generations, self._reasoned(generations), strict=True):
            if text.finish_reason:  # It never came to an answer.
                generation.forced = text.tokens
            else:
                searches.append(EndingSearch(generation, self._ending, generation.random(self._decoding.seed)))
                drafts.append(Draft(text))
        if searches:
            self._explore(list(zip(searches, drafts, strict=True)), FIRST_DRAFT)
        self._check_finalists(searches)
        for attempt in ROUNDS:
            starts = [(each, Draft(each.starts[attempt.back].fork())) for each in searches if each.needs(attempt)]
            for group in self._groups(starts, attempt.width):
                self._explore(group, attempt)
            self._check_finalists([search for search, _ in starts])
        for search in searches:
            search.root.forced = [*search.winner(), self._end]

    def _reasoned(self, generations: Sequence[Generation]) -> list[Generation]:
        """Let the model reason as it would without a search. Return a copy of each text, up to where it answers."""
        engine, penalty = self._engine, RepetitionPenalty(self._decoding.repetition_penalty)
        texts = [generation.fork() for generation in generations]
        if reasoning := _still_reasoning(texts):
            engine.admit(reasoning)
        while reasoning:
            tokens = choose_tokens(penalty.apply(self._logits(1), reasoning), reasoning, self._decoding)
            for text, token in zip(reasoning, tokens.tolist(), strict=True):
                text.accept(token, self._ending)
            engine.keep(reasoning := _still_reasoning(reasoning))
        # A text that answered at once has written a token of its answer, which the search must be free to choose.
        return [text if text.answer_start else each.fork() for each, text in zip(generations, texts, strict=True)]

    def _groups(self, rows: Sequence[_Row], width: int) -> Iterator[list[_Row]]:
        group: list[_Row] = []
        for row in rows:
            if group and not self._has_room([draft.text for _, draft in (*group, row)] * width):
                yield group
                group = []
            group.append(row)
        if group:
            yield group

    def _explore(self, rows: list[_Row], attempt: Round) -> None:
        """Advance drafts until all have ended or passed their targets."""
        engine, penalty = self._engine, RepetitionPenalty(self._decoding.repetition_penalty)
        engine.admit([draft.text for _, draft in rows])
        while rows:
            logits = self._logits(1)
            logprobs, penalised = logits.log_softmax(-1), penalty.apply(logits, engine.active)
            allowed = self._allowed(logprobs if penalised is logits else penalised.log_softmax(-1), rows)
            if attempt is FIRST_DRAFT:
                tokens = choose_tokens(allowed, engine.active, self._decoding)[:, None]
            else:
                tokens = allowed.topk(min(_CANDIDATES, allowed.shape[1])).indices
            outlooks = self._outlooks(logprobs, tokens, allowed.gather(1, tokens))
            parent_rows = {draft: row for row, (_, draft) in enumerate(rows)}
            steps = list(_step(rows, outlooks, attempt))
            rows, parents = [(search, new) for search, _, new in steps], [parent_rows[old] for _, old, _ in steps]
            penalty.branch(parents, [draft.text for _, draft in rows])
            engine.branch(parents, [draft.text for _, draft in rows])

    def _logits(self, n_steps: int) -> Tensor:
        return self._engine.advance([n_steps] * len(self._engine.active))["logits"].to(self._stops.device).float()

    def _allowed(self, logprobs: Tensor, rows: Sequence[_Row]) -> Tensor:
        """Discourage loops. Rule out the end token, and a stop that leaves too few words for another sentence."""
        device, texts = logprobs.device, self._vocabulary.texts
        repeats = {
            row * logprobs.shape[1] + token: penalty
            for row, (_, draft) in enumerate(rows)
            for token, penalty in repeat_penalties(draft.text.tokens[draft.text.answer_start :], texts).items()
        }
        near = [row for row, (search, draft) in enumerate(rows) if search.is_near_target(draft.text)]
        logprobs = logprobs.nan_to_num(-math.inf, neginf=-math.inf).index_fill_(1, self._banned, -math.inf)
        logprobs.view(-1)[upload([*repeats], device, torch.long)] += upload([*repeats.values()], device, torch.float32)
        logprobs[upload(near, device, torch.long)[:, None], self._banned_near_target] = -math.inf
        return logprobs

    def _outlooks(self, logprobs: Tensor, tokens: Tensor, of_tokens: Tensor) -> list[Outlook]:
        stop = self._bare_stops[logprobs[:, self._bare_stops].argmax(-1)]
        of_stops = logprobs[:, self._stops].logsumexp(-1).nan_to_num(-math.inf)
        columns = stop[:, None], of_stops[:, None], tokens, of_tokens
        # This is the step's one wait for the device.
        table, split = torch.cat([column.float() for column in columns], dim=1).cpu().numpy(), 2 + tokens.shape[1]
        return [Outlook(int(row[0]), float(row[1]), row[2:split].astype(int).tolist(), row[split:]) for row in table]

    def _check_finalists(self, searches: Sequence[EndingSearch]) -> None:
        """Ask the model whether the best finalists could end where they do, if it reads them without their prompts.

        A model that copies from its prompt expects a stop where its source has one, and not wherever a sentence is
        whole.
        """
        readings = {}
        for search in searches:
            for finalist in search.unchecked():
                *words, stop = finalist.text.tokens[finalist.text.answer_start :][-_TOKENS_READ_ALONE:]
                alone = Generation(search.root.prompt, [self._vocabulary.start, *words], forced=[stop, self._end])
                readings[search, Draft(alone)] = finalist
        for group in self._groups(list(readings), 1):
            self._engine.admit([reading.text for _, reading in group])
            logprobs = self._logits(2).log_softmax(-1)
            self._engine.keep([])
            stops, breaks = logprobs[0::2, self._stops].logsumexp(-1), logprobs[1::2, self._breaks].logsumexp(-1)
            breaks = breaks.logaddexp(logprobs[0::2, self._breaking_stops].logsumexp(-1) - stops)
            for row, found in zip(group, torch.stack([stops, breaks], dim=1).tolist(), strict=True):
                readings[row].note_reading(*found)


def _still_reasoning(texts: Sequence[Generation]) -> list[Generation]:
    return [each for each in texts if each.reasoning and each.reasoning.answers_from is None and not each.finish_reason]


def _step(
    rows: Sequence[_Row], outlooks: Sequence[Outlook], attempt: Round
) -> Iterator[tuple[EndingSearch, Draft, Draft]]:
    """Yield the drafts of the next pass, each after its search and its parent."""
    running = defaultdict(list)
    for (search, draft), outlook in zip(rows, outlooks, strict=True):
        search.try_stop(draft, outlook)
        if attempt is not FIRST_DRAFT:
            running[search].append((draft, outlook))
            continue
        search.mark_start(draft)
        if longer := search.follow(draft, outlook.tokens[0], float(outlook.logprobs[0])):
            yield search, draft, longer
    for search, drafts in running.items():
        yield from ((search, *pair) for pair in search.draw(drafts, attempt.width))
