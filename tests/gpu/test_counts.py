"""What the host launches under real traffic, counted over a device that runs nothing."""

import pytest

from benchmarks import gpu_host


@pytest.fixture(scope="module")
def counts():
    return gpu_host.count_traffic(streams=64, steps=400)


def test_95_percent_of_steps_overlap_with_a_quarter_of_the_requests_using_each_stateful_sampler(counts):
    assert counts.overlapped_steps >= 0.95 * counts.steps


def test_every_step_replays_a_graph_while_prompts_arrive(counts):
    assert counts.graph_steps == counts.steps
    assert 0.1 * counts.steps < counts.prompt_steps < 0.9 * counts.steps


def test_the_head_and_the_sampler_take_at_most_three_launches(counts):
    assert "sample_rows" in counts.most_launches and counts.most_launches.total() <= 3
