"""The table of cases: each module exports `CASES`, a list of `harness.Case`."""
