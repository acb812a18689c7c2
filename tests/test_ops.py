"""Every row of the table of cases, on every back end and target."""

import pytest
from harness import all_cases, check


@pytest.mark.thinned(4, always="operators-|matmul-")  # These hold the instructions and tiles that targets differ in.
@pytest.mark.parametrize("case", all_cases(), ids=str)
def test_values_and_gradients_match_pytorch(case, target):
    check(case, target)
