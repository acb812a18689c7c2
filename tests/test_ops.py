"""Every row of the table of cases, on every back end and target."""

import pytest
from harness import all_cases, check


@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_values_and_gradients_match_pytorch(case, target):
    check(case, target)
