import pytest

pytest.register_assert_rewrite("tests.sampling.support", "tests.sampling.rules")
