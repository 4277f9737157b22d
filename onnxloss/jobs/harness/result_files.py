"""Write an evaluation's results and samples, with lm-eval's own names and contents."""

import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

from onnxloss import notices, patching
from onnxloss.errors import OnnxLossError
from onnxloss.progress import status
from onnxloss.store import staging


class Output:
    def __init__(self, path: Path, model_name: str) -> None:
        """Refuses a place that cannot be written, before the work."""
        from lm_eval.loggers import EvaluationTracker
        from lm_eval.utils import sanitize_model_name

        self.tracker = EvaluationTracker(output_path=str(path))
        self._folder = path.parent if path.suffix == ".json" else path / sanitize_model_name(model_name)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise staging.cannot_write(path, error) from error

    def write(self, results: dict[str, Any]) -> None:
        from lm_eval.loggers import evaluation_tracker

        samples = results.pop("samples", None)
        results["config"] |= {"model": "onnxloss", "notices": list(map(vars, notices.so_far()))}
        self.tracker.general_config_tracker.model_source = "onnxloss"
        with patching.replaced(evaluation_tracker, "eval_logger", _Strict(self._folder)):
            self.tracker.save_results_aggregated(results, samples)
            for task, own in (samples or {}).items():
                self.tracker.save_results_samples(task, own)
        status.info("Wrote the results%s to %s.", " and the samples" if samples else "", self._folder)


class _Strict(logging.Logger):
    """The harness only logs a file that it could not write, from inside its handler of the error."""

    def __init__(self, folder: Path) -> None:
        super().__init__(__name__)
        self._folder = folder

    def warning(self, msg: object, *args: object, **kwargs: Any) -> None:
        raise OnnxLossError(f"{msg} in {self._folder} ({sys.exception()}). Check --output-path, and the free space.")
