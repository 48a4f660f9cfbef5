from benchmarks import gpu


def test_the_benchmark_runs(tmp_path):
    assert gpu.main(["--tiny", "--folder", str(tmp_path)]) == 0
