import pytest

from tests.compatibility.builds import RELEASES, installed


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def release(request):
    return installed(request.param)
