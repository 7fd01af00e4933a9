"""MLflow's copy of the record, and the links from users' runs and models to builds."""


def is_model_uri(reference: str) -> bool:
    """Whether a reference names an MLflow run or model, rather than something in the registry."""
    return reference.startswith(("runs:/", "models:/"))
