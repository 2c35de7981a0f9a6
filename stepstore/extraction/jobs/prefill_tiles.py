"""Collecting recorded prompt positions into the tiles of a run's prefill."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from stepstore.extraction.decoding.sink import Steps
from stepstore.extraction.generations.generation import Generation
from stepstore.extraction.hooks.recorder import Captured
from stepstore.extraction.jobs.tile_buffer import PADDING, TileBuffer
from stepstore.store.format.arrays import ArraySpec
from stepstore.store.format.group import Group
from stepstore.store.format.layout import is_prefill, is_tiled, own_name, prompt_depth
from stepstore.store.writing.bands import BandWriter


@dataclass(eq=False)
class _Strip:
    """The few prompts that share their tiles."""

    writer: BandWriter
    members: Sequence[Generation]
    next_tile: int
    rows: dict[Generation, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The rows of the tile buffer that hold each member's unwritten positions, in order."""


class PrefillTiles:
    """Writes each tile of the prefill as soon as all its prompts have been read past it."""

    def __init__(self, like: Group, device: torch.device) -> None:
        specs = [spec for spec in like.specs.values() if is_tiled(spec) and is_prefill(spec)]
        self._buffer, self._strips = TileBuffer(specs, device), dict[Generation, _Strip]()
        self._n_steps, (self._tile_prompts, self._tile_steps) = specs[0].shape[1], specs[0].chunks[:2]
        # Keys are stored for the whole prompt, where the other arrays may have only its last positions.
        self._by_depth: dict[int, list[ArraySpec]] = defaultdict(list)
        for spec in specs:
            self._by_depth[prompt_depth(like.attrs["settings"]["prompt_steps"], [own_name(spec)])].append(spec)

    def open_block(self, writer: BandWriter, generations: Sequence[Generation]) -> None:
        for start in range(0, len(generations), self._tile_prompts):
            members = generations[start : start + self._tile_prompts]
            first_tile = (self._n_steps - max(member.n_unread for member in members)) // self._tile_steps
            strip = _Strip(writer, members, first_tile)
            self._strips |= {member: strip for member in members if member.n_unread}

    def reserve(self, captured: Captured) -> None:
        n_rows = len(next(iter(captured.values())))
        self._buffer.reserve(captured, needed=n_rows, expected=n_rows + self._tile_prompts * self._tile_steps)

    def add(self, steps: Steps) -> None:
        rows, strips = self._buffer.put(steps.captured, len(steps.scores)), dict[_Strip, None]()
        for feed in steps.feeds:
            strip = self._strips[feed.generation] if feed.generation.n_unread else self._strips.pop(feed.generation)
            strip.rows[feed.generation] += rows[feed.rows]
            strips[strip] = None
        for strip in strips:
            n_read = self._n_steps - max(member.n_unread for member in strip.members)
            n_whole = (n_read + (self._tile_steps - 1 if n_read == self._n_steps else 0)) // self._tile_steps
            while strip.next_tile < n_whole:
                self._write_next_tile(strip)

    def _write_next_tile(self, strip: _Strip) -> None:
        steps = strip.next_tile * self._tile_steps - self._n_steps + np.arange(self._tile_steps)
        rows = np.full((self._tile_prompts, self._tile_steps), PADDING)
        for place, member in zip(rows, strip.members, strict=False):
            waiting = strip.rows[member]
            skipped = -member.n_unread - len(waiting) - steps[0]  # A short prompt begins later than the tile.
            taken = waiting[: max(0, len(place) - skipped)]
            place[skipped : skipped + len(taken)] = taken
            del waiting[: len(taken)]
        number = strip.members[0].prompt // self._tile_prompts
        for depth, specs in self._by_depth.items():
            if (kept := np.where(steps >= -depth, rows, PADDING)).any():
                for spec, chunks in self._buffer.tiles(kept, specs):
                    strip.writer.put_tile(spec, number, strip.next_tile, chunks)
        self._buffer.release(rows[rows != PADDING].tolist())
        strip.next_tile += 1
