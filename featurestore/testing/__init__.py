"""For authors of transforms: run one without a store, and check that it keeps the contract."""

from featurestore.testing.contract import check_transform
from featurestore.testing.trial import Fitted, fit_transform

__all__ = ["Fitted", "check_transform", "fit_transform"]
