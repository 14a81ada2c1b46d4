import pytest

pytest.register_assert_rewrite("tests.trainers.jobs", "tests.trainers.runs")
