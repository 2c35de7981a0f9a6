"""An activation store for language-model generation. docs/reference.md describes the names below.

They are the whole public API; the modules behind them may change.
"""

from importlib.metadata import version

from stepstore.analysis.attribution.cwa import cwa
from stepstore.analysis.attribution.dla import dla
from stepstore.analysis.attribution.lens import logit_lens
from stepstore.analysis.batches import RowBatches
from stepstore.analysis.most_active import most_active
from stepstore.analysis.probes.directions import Direction, difference_of_means
from stepstore.analysis.probes.fitted_probe import Probe, fit_probe
from stepstore.analysis.probes.probe import probe
from stepstore.analysis.probes.units import units
from stepstore.analysis.results.outputs import save
from stepstore.analysis.results.tidy import to_table
from stepstore.analysis.targets import Target, overlap, top_components, top_units
from stepstore.analysis.text.lengths import length_error
from stepstore.analysis.text.ratings import rating_sheet, read_ratings
from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.extraction.api import estimate, extract
from stepstore.extraction.jobs.plan import Estimate
from stepstore.extraction.options import Compute, Decoding, ModelSpec, Recording
from stepstore.extraction.source import LoadedModel, load_model
from stepstore.finetuning.api import Training, finetune
from stepstore.intervention.control import calibrate, control
from stepstore.intervention.controller import Controller
from stepstore.intervention.editing import editing
from stepstore.intervention.edits import Add, Edit, Mean, Patch, Project, Scale, Zero
from stepstore.intervention.evaluation import evaluate
from stepstore.intervention.sweeps import decoding_of, intervene, model_spec_of, scaling_conditions, sweep
from stepstore.report.figures import plot_cwa, plot_cwa_map, plot_probe, plot_units
from stepstore.report.page import write_report
from stepstore.report.text_figures import plot_changes, plot_length_errors, plot_mae, plot_sweep
from stepstore.store.copying.export import export
from stepstore.store.reading.overview import info
from stepstore.store.reading.run import Run, open_run
from stepstore.store.verify import Damage, Verification, verify
from stepstore.studies.prompt_sets import prompt_set
from stepstore.studies.recipes.length_units import LengthUnitsStudy
from stepstore.studies.recipes.word_count import WordCountStudy
from stepstore.text import word_diff

__version__ = version("stepstore")
__all__ = [
    "Add",
    "Compute",
    "Controller",
    "Damage",
    "DamagedStoreError",
    "Decoding",
    "Direction",
    "Edit",
    "Estimate",
    "LengthUnitsStudy",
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
    "Training",
    "Verification",
    "WordCountStudy",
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
    "finetune",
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
    "plot_changes",
    "plot_cwa",
    "plot_cwa_map",
    "plot_length_errors",
    "plot_mae",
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
    "write_report",
]
