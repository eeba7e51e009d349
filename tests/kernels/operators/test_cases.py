import pytest
from cases import CASES
from support import check


@pytest.mark.parametrize("name", CASES)
def test_case(device, name):
    check(device, *CASES[name]())
