import pytest
from threadpoolctl import ThreadpoolController


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On inputs this small, scikit-learn's threads only wait for each other."""
    import sklearn.neighbors  # noqa: F401 (only a library that is loaded can be limited)

    with ThreadpoolController().limit(limits=1):
        yield
