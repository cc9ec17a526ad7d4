import pytest

from support.places import POCKET
from support.servers import Server


@pytest.fixture(scope="session")
def server():
    """Shared, so a file that uses it joins the xdist group "server"."""
    with Server(POCKET, key="sesame") as running:
        yield running
        assert "Traceback" not in running.log
