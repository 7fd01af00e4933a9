"""MLflow's way into a model. A copy of this file is saved in each, beside an archive of the code that serves it."""

import sys
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any
from zipimport import zipimporter

ARCHIVE = "featurestore.zip"


def _load_pyfunc(data: str) -> Any:
    # The archive holds only part of the package, so it must not hide an installed copy.
    if not find_spec("featurestore"):
        archive = zipimporter(str(Path(__file__).with_name(ARCHIVE)))
        spec = archive.find_spec("featurestore")
        assert spec
        sys.modules[spec.name] = package = module_from_spec(spec)
        archive.exec_module(package)
    from featurestore.deployment.predictor import Predictor

    return Predictor(Path(data))
