from . import testing as testing
from .errors import OnnxLossError as OnnxLossError
from .errors import OnnxLossWarning as OnnxLossWarning
from .jobs.check import check as check
from .jobs.compare import compare as compare
from .jobs.export.attach import attach as attach
from .jobs.export.export_loss import export_loss as export_loss
from .jobs.export.exporting import export as export
from .jobs.load import load as load
from .jobs.score import score as score
from .jobs.train import find_lr as find_lr
from .jobs.train import train as train
from .scoring.model import Model as Model

__version__: str
