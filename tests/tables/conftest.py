import pytest

from .test_tables import fitted


@pytest.fixture(params=[False, True], ids=["orderless", "network"])
def table(request):
    return fitted(request.param)
