from stepstore.extract.api import extract, estimate
from stepstore.extract.options import *
from stepstore.extract.source import load_model
from stepstore.store.run import open_run
