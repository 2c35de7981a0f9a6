"""Generations that outgrow the memory for their cache, and costs that must not grow with a text."""

import numpy as np
import pytest
import tiny
import torch
from helpers import assert_matches_plain_passes, assert_same_run, record
from torch.utils._python_dispatch import TorchDispatchMode

import stepstore as ss
from stepstore.extraction.decoding import sampling, scheduler
from stepstore.extraction.decoding.memory import MemoryPlan, writer_pool_size
from stepstore.extraction.engines.packed import PackedEngine
from stepstore.extraction.engines.padded import PaddedEngine
from stepstore.extraction.generations.generation import Ending, Generation
from stepstore.extraction.jobs.tile_buffer import TileBuffer
from stepstore.machine import capacity
from stepstore.text.words import count_words

BOTH_ENGINES = pytest.mark.parametrize(("family", "engine"), [("llama", PackedEngine), ("lfm2", PaddedEngine)])


def watch_engine(monkeypatch, engine):
    """Return two lists that fill up: the resumed generations, and each step's batch size and cached tokens."""
    resumed, sizes, admit, advance = [], [], engine.admit, engine.advance

    def admitting(self, generations):
        resumed.extend(generation for generation in generations if generation.tokens)
        admit(self, generations)

    def advancing(self, counts):
        sizes.append((len(counts), self.cached_tokens([generation.position + 1 for generation in self.active])))
        return advance(self, counts)

    monkeypatch.setattr(engine, "admit", admitting)
    monkeypatch.setattr(engine, "advance", advancing)
    return resumed, sizes


@BOTH_ENGINES
@pytest.mark.slow
def test_generations_that_are_set_aside_go_on_as_if_they_were_not(tmp_path, monkeypatch, family, engine):
    model = ss.load_model(tiny.build(family, end_tokens=[], max_position_embeddings=512), tiny.tokenizer())
    options = {"temperature": 1.0, "repetition_penalty": 1.1, "max_new_tokens": 400, "batch_size": 8, "logits": 3}
    expected = record(tmp_path, model, run="expected", sites=["resid_post"], **options)
    resumed, sizes = watch_engine(monkeypatch, engine)
    monkeypatch.setattr(MemoryPlan, "cache_tokens", lambda *_: 2_000)
    monkeypatch.setattr(scheduler, "_LOOKAHEAD", 8)
    assert_same_run(record(tmp_path, model, sites=["resid_post"], **options), expected, 1e-3)
    assert resumed and sizes[0][0] == 7 and max(size for _, size in sizes) <= 2_000
    assert sum(n_rows for n_rows, _ in sizes) == 7 * 400


def test_the_parts_of_a_split_block_take_turns_so_that_few_steps_wait(tmp_path, monkeypatch):
    model, waiting, put = tiny.build(end_tokens=[], max_position_embeddings=512), [], TileBuffer.put
    monkeypatch.setattr(TileBuffer, "put", lambda self, *args: (waiting.append(self.n_lent), put(self, *args))[1])
    monkeypatch.setattr(PackedEngine, "cached_tokens", lambda _, lengths: len(lengths))
    monkeypatch.setattr(MemoryPlan, "cache_tokens", lambda *_: 7)  # Seven of the block's eight generations fit.
    monkeypatch.setattr("stepstore.store.format.layout.CHUNK_BYTES", 4 * 32 * 64)  # A tile is 8 prompts by 8 steps.
    run = record(tmp_path, model, ["Hi"], repeats=8, max_new_tokens=320, batch_size=8, temperature=1.0)
    assert max(waiting) <= 8 * (64 + 8)
    assert_matches_plain_passes(run, model)


def test_long_texts_that_run_out_of_memory_leave_later_short_ones_a_full_batch(tmp_path, monkeypatch):
    model = ss.load_model(tiny.build(end_tokens=[], max_position_embeddings=1024), tiny.tokenizer())
    prompts, advance = [f"{index}" * 600 for index in range(8)] + ["Hi"] * 16, PackedEngine.advance

    def limited(self, counts):
        if sum(generation.position for generation in self.active) > 2_000:
            raise torch.OutOfMemoryError("out of memory")
        return advance(self, counts)

    monkeypatch.setattr(PackedEngine, "advance", limited)
    _, sizes = watch_engine(monkeypatch, PackedEngine)
    run = record(tmp_path, model, prompts, batch_size=8)
    assert min(n_rows for n_rows, _ in sizes) < 4 and sizes[-1][0] == 8 and (run["n_steps"] == 12).all()


def test_a_passing_shortage_of_memory_does_not_slow_the_rest_of_the_job(tmp_path, monkeypatch):
    model = ss.load_model(tiny.build(end_tokens=[], max_position_embeddings=1024), tiny.tokenizer())
    failures, advance = [torch.OutOfMemoryError("out of memory")], PackedEngine.advance

    def failing_once(self, counts):
        if failures:
            raise failures.pop()
        return advance(self, counts)

    monkeypatch.setattr(PackedEngine, "advance", failing_once)
    _, sizes = watch_engine(monkeypatch, PackedEngine)
    record(tmp_path, model, [f"{index:<600}" for index in range(40)], batch_size=8)
    assert sizes[1][0] < 8 and sizes[-1][0] == 8


def test_a_prompt_longer_than_the_budget_runs_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(MemoryPlan, "cache_tokens", lambda *_: 100)
    assert_matches_plain_passes(record(tmp_path, tiny.build(), ["x" * 150, "y"]), tiny.build())


def test_beams_that_outgrow_the_cache_search_fewer_prompts_at_once(tmp_path, monkeypatch):
    model, options = ss.load_model(tiny.build(), tiny.tokenizer()), {"beams": 3, "batch_size": 16}
    expected = record(tmp_path, model, run="expected", **options)
    _, sizes = watch_engine(monkeypatch, PackedEngine)
    monkeypatch.setattr(MemoryPlan, "cache_tokens", lambda *_: 800)
    assert_same_run(record(tmp_path, model, **options), expected)
    assert max(size for _, size in sizes) <= 800


def test_a_host_without_room_for_the_cache_raises_before_it_is_killed(tmp_path, monkeypatch):
    model = ss.load_model(tiny.build(), tiny.tokenizer())
    with monkeypatch.context() as patch, pytest.raises(ss.StepstoreError, match="Out of memory with one prompt"):
        patch.setattr(capacity, "free_memory", lambda: 1000)
        record(tmp_path, model)
    assert_matches_plain_passes(record(tmp_path, model), tiny.build())


class LargestTensor(TorchDispatchMode):
    n_values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.n_values = max(self.n_values, result.numel())
        return result


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.slow
def test_a_long_replay_makes_no_tensor_of_quadratic_size(tmp_path, family):
    model, largest = tiny.build(family, end_tokens=[], max_position_embeddings=10_000), {}
    loaded, ids = ss.load_model(model, tiny.tokenizer()), np.random.default_rng(0).integers(32, 127, 8_000).tolist()
    for length in (2_000, 8_000):
        rows = [{"prompt": bytes(ids[: length // 2]).decode(), "ids": ids[: length // 2]}]
        rows.append({"prompt": "Hi", "ids": ids[:3]})
        with LargestTensor() as mode:
            run = record(tmp_path, loaded, rows, run=str(length), replay="ids", replay_end=False, max_new_tokens=None)
        largest[length] = mode.n_values
        if length == 2_000:
            assert_matches_plain_passes(run, model, 1e-3)
    assert largest[8_000] <= 1.5 * largest[2_000]


@pytest.mark.parametrize("seed", range(10))
def test_running_text_equals_decoding_every_prefix(seed):
    random, tokenizer = np.random.default_rng(seed), tiny.tokenizer()
    pieces = [list(text.encode()) for text in ("a", " ", "é", "🙂", "\n", "word ")]
    pieces += [[tiny.START], [258], [259], [0xF0, 0x9F], [0x80], [0x80] * 50, [tiny.START] * 50]
    tokens = [token for index in random.integers(len(pieces), size=40) for token in pieces[index]] + [ord("z")]
    generation, ending = Generation(0, [1]), Ending(tokenizer, [], len(tokens))
    for token in tokens:
        generation.accept(token, ending)
    text, ends = ending.decode(tokens), generation.char_ends()
    assert "".join(generation.running_text.pieces) == generation.text == text
    for step in range(len(tokens)):
        so_far = ending.decode(tokens[: step + 1])
        assert len(so_far.rstrip("\ufffd")) <= ends[step] <= len(so_far)
        assert generation.running_text.words_before(step + 1) == count_words(text[: ends[step]])


def test_the_work_for_a_token_does_not_grow_with_the_text(monkeypatch):
    sizes, upload, decode = [], sampling.upload, Ending.decode
    monkeypatch.setattr(sampling, "upload", lambda values, *args: (sizes.append(len(values)), upload(values, *args))[1])
    monkeypatch.setattr(Ending, "decode", lambda self, tokens: (sizes.append(len(tokens)), decode(self, tokens))[1])
    generation, ending = Generation(0, [1, 2]), Ending(tiny.tokenizer(), [], 10_000, stop=["never"])
    penalty = sampling.RepetitionPenalty(2.0)
    for token in np.random.default_rng(0).integers(20, 256, 3_000).tolist():
        generation.accept(token, ending)
        scores = penalty.apply(torch.ones(1, 266), [generation])
    assert max(sizes) < 40
    assert set(np.flatnonzero(scores[0] == 0.5)) == {1, 2, *generation.tokens}


def test_writers_follow_the_cores_and_the_memory_but_not_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(capacity, "CPU_COUNT", 16)
    monkeypatch.setattr(capacity, "free_memory", lambda: 100e9)
    assert writer_pool_size(16 << 20, 200) == (16, 216)
    monkeypatch.setattr(capacity, "free_memory", lambda: 1 << 30)
    assert writer_pool_size(16 << 20, 200) == (7, 7)
