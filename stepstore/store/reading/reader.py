"""The reader behind an open run, which the rest of the package works with."""

import copy
import hashlib
import json

import numpy as np

from stepstore.selection.rows import Selection, TiledRows
from stepstore.selection.selecting import select
from stepstore.selection.steps import Steps
from stepstore.store.folders.base import Folder
from stepstore.store.format.attributes import RunAttributes
from stepstore.store.format.bands import band_digests, band_size
from stepstore.store.format.catalog import has_weights
from stepstore.store.format.group import Group, open_group
from stepstore.store.format.sites import Site
from stepstore.store.reading.derived_sites import DerivedSite
from stepstore.store.reading.run_sources import RunSources
from stepstore.store.reading.table import RunTable
from stepstore.store.reading.weights import Weights, open_weights


class RunReader:
    """A run, as its `table` of selected prompts, the `sources` of its activations, and its model's `weights`.

    Users get a `Run`, which wraps this.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self.folder = group.folder
        self.attrs = group.attrs
        """The run's attributes as they are stored. `attributes` has them as typed records."""
        self.attributes = group.attributes_as(RunAttributes)
        self.model, self.settings, self.edits = self.attributes.model, self.attributes.settings, self.attributes.edits
        self.cache_key = group.scope
        """What the keys of cached values begin with. Opening the run again gives another."""
        self.table = RunTable(group, self.settings)
        self.sources = RunSources(group, self.attributes)

    @classmethod
    def open(cls, folder: Folder) -> "RunReader":
        """Open a run, whether or not it is finished."""
        return cls(open_group(folder))

    def __str__(self) -> str:
        return str(self.folder)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def model_name(self) -> str:
        return self.folder.parent.name

    @property
    def full_name(self) -> str:
        """The run's name within its store, as `MODEL/RUN`."""
        return f"{self.model_name}/{self.name}"

    def narrowed(self, prompts: np.ndarray) -> "RunReader":
        """Return a reader of the same run that selects these prompts."""
        other = copy.copy(self)
        other.table = self.table.narrowed(prompts)
        return other

    def with_site(self, site: DerivedSite) -> "RunReader":
        """Return a reader of the same prompts that also has a derived site."""
        other = copy.copy(self)
        other.sources = self.sources.with_site(site)
        return other

    def select(self, steps: Steps | None, *sites: str) -> Selection:
        """Select some steps, and refuse any that the run did not record of these sites, or of the usual ones."""
        return select(self.table, steps, self.sources.depth(*sites))

    def rows(self, steps: Steps | None = None) -> TiledRows:
        """Return the rows of `select`, in the order in which to read them."""
        return self.sources.tiling.ordered(self.select(steps).rows())

    @property
    def weights(self) -> Weights:
        return open_weights(self._group)

    @property
    def lacks_weights(self) -> bool:
        """Whether the run was exported without weights, and none have been put beside it since."""
        return self.attributes.without_weights and not has_weights(self.folder.parent)

    def layers_edited_at(self, site: Site) -> set[int]:
        return {edit["layer"] for edit in self.edits if edit["site"] == site.name}

    def is_still(self, now: Group) -> bool:
        """Tell whether a group that was just opened is the one that this reader has been reading."""
        return self._group.metadata == now.metadata and not self._group.was_replaced

    def content_digest(self) -> str:
        """Hash the checksums of all that the run stores, whichever prompts are selected. No activation is read.

        The digest changes with any stored value, and with the way in which the run is cut into chunks. It is the same
        for a whole export of a run of format 2. For an unfinished run it covers the committed prompts.
        """
        group = self._group
        bands = np.unique(self.table.widened().prompts // band_size(group)).tolist()
        listed = json.dumps([group.fixed_objects, band_digests(group, bands)], sort_keys=True)
        return hashlib.sha256(listed.encode()).hexdigest()[:32]
