"""MLflow's way into a model. A copy of this file is saved in each, beside an archive of the code that serves it."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ARCHIVE = "featurestore.zip"


def _load_pyfunc(data: str) -> Any:
    # The archive holds only part of the package, so it must not hide an installed copy.
    if not find_spec("featurestore"):
        sys.path.append(str(Path(__file__).with_name(ARCHIVE)))
    from featurestore.deployment.predictor import Predictor

    return Predictor(Path(data))
