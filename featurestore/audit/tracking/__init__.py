"""MLflow's copy of the record, and the links from users' runs and models to builds."""

from featurestore.errors import StoreError


class MlflowError(StoreError):
    """MLflow is out of reach, or has refused. `code` is MLflow's name for a refusal."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class AbsentError(MlflowError):
    """MLflow has answered that there is no such run or model."""


def is_model_uri(reference: str) -> bool:
    """Whether a reference names an MLflow run or model, rather than something in the registry."""
    return reference.startswith(("runs:/", "models:/"))
