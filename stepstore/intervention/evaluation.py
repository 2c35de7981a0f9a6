"""Scoring runs' texts, with a model as the judge of their fluency if one is given."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from stepstore.analysis.common.comparing import Runs
from stepstore.analysis.text.metrics import text_metrics
from stepstore.analysis.text.paired import compare_texts
from stepstore.errors import require_positive
from stepstore.extraction.generations.generation import Generation
from stepstore.extraction.options import Decoding
from stepstore.extraction.source import ModelLike, ModelSource
from stepstore.store.reading.run import RunLike


def evaluate(
    runs: Runs,
    *,
    baseline: RunLike | None = None,
    source: str | None = None,
    reference: str | None = None,
    target: str | None = None,
    judge: ModelLike | None = None,
    tokenizer: Any = None,
    resamples: int = 10_000,
    seed: int = 0,
) -> xr.Dataset:
    """Read runs' texts and score them: `mean`, `se` and `count` along `metric`.

    A baseline with the same prompts adds `diff`, `diff_low`, `diff_high` and `p`, from a paired bootstrap.
    docs/methods.md defines the metrics.

    Args:
        source: The column of source texts, for delta CR. By default `source`, if there is one.
        reference: The column of gold texts, or JSON lists of them. By default `reference`, if there is one.
        target: The column of requested lengths in words, for the MAE.
        judge: A model, for perplexity.
    """
    require_positive(resamples=resamples)
    judging = None if judge is None else partial(_perplexity, judge=ModelSource(judge, tokenizer))
    measure = partial(text_metrics, source=source, reference=reference, target=target, judge=judging)
    return compare_texts(runs, measure, baseline, resamples, seed)


def _perplexity(texts: np.ndarray, judge: ModelSource) -> np.ndarray:
    """Of each text alone after the start token; NaN for an empty one."""
    from stepstore.extraction.decoding.unstored import generate_unstored

    tokenizer = judge.tokenizer
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    ids = [tokenizer(text.strip(), add_special_tokens=False)["input_ids"][: judge.limits.context] for text in texts]
    replays = [Generation(index, [start], forced=tokens) for index, tokens in enumerate(ids)]
    generate_unstored(judge.model, [replay for replay in replays if replay.forced], Decoding())
    return np.exp([-replay.logprob / len(replay.tokens) if replay.tokens else np.nan for replay in replays])
