"""An activation store for language-model generation. docs/reference.md describes the names below.

They are the whole public API; the modules behind them may change.
"""

from importlib.metadata import version

from stepstore.analyze.attribution import dla
from stepstore.analyze.batches import RowBatches
from stepstore.analyze.directions import Direction, difference_of_means
from stepstore.analyze.fitted import Probe, fit_probe
from stepstore.analyze.lengths import length_error
from stepstore.analyze.lens import logit_lens
from stepstore.analyze.outputs import save
from stepstore.analyze.probes import probe
from stepstore.analyze.ranking import most_active, units
from stepstore.analyze.targets import Target, overlap, top_components, top_units
from stepstore.analyze.tidy import to_table
from stepstore.analyze.weighted import cwa
from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.extract.api import estimate, extract
from stepstore.extract.options import Compute, Decoding, ModelSpec, Recording
from stepstore.extract.source import LoadedModel, load_model
from stepstore.intervene.control import calibrate, control
from stepstore.intervene.controller import Controller
from stepstore.intervene.edits import Add, Edit, Mean, Patch, Project, Scale, Zero
from stepstore.intervene.evaluation import evaluate, word_diff
from stepstore.intervene.hooks import editing
from stepstore.intervene.ratings import rating_sheet, read_ratings
from stepstore.intervene.sweeps import decoding_of, intervene, model_spec_of, scaling_conditions, sweep
from stepstore.report.figures import plot_cwa, plot_cwa_map, plot_probe, plot_sweep, plot_units
from stepstore.store.export import export
from stepstore.store.overview import info
from stepstore.store.run import Run, open_run
from stepstore.store.verify import verify
from stepstore.studies.prompt_sets import prompt_set

__version__ = version("stepstore")
__all__ = [
    "Add",
    "Compute",
    "Controller",
    "DamagedStoreError",
    "Decoding",
    "Direction",
    "Edit",
    "LoadedModel",
    "Mean",
    "ModelSpec",
    "Patch",
    "Probe",
    "Project",
    "Recording",
    "RowBatches",
    "Run",
    "Scale",
    "StepstoreError",
    "Target",
    "Zero",
    "calibrate",
    "control",
    "cwa",
    "decoding_of",
    "difference_of_means",
    "dla",
    "editing",
    "estimate",
    "evaluate",
    "export",
    "extract",
    "fit_probe",
    "info",
    "intervene",
    "length_error",
    "load_model",
    "logit_lens",
    "model_spec_of",
    "most_active",
    "open_run",
    "overlap",
    "plot_cwa",
    "plot_cwa_map",
    "plot_probe",
    "plot_sweep",
    "plot_units",
    "probe",
    "prompt_set",
    "rating_sheet",
    "read_ratings",
    "save",
    "scaling_conditions",
    "sweep",
    "to_table",
    "top_components",
    "top_units",
    "units",
    "verify",
    "word_diff",
]
