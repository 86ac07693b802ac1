import sys

import pytest
from support.tools import CHECKOUT

sys.path.append(str(CHECKOUT))  # the campaign is not installed


@pytest.fixture(scope="session")
def site():
    from chaos.site import Site

    with Site() as site:
        yield site
