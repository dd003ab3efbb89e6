import pytest

from tests.transceiver.rigged import WAYS


@pytest.fixture(params=WAYS)
def way(request):
    """Each route, and the staged one over each link."""
    return request.param
