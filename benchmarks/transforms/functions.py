"""The user's own code, for the `python` transform."""

import numpy as np


def damped(amount, change):
    return np.tanh(change) * amount
