from benchmarks import gpu


def test_the_benchmark_runs_on_what_a_bare_gpu_machine_has(capsys):
    gpu.main(["--tiny"])
    report = capsys.readouterr().out
    assert all(line in report for line in ("fused", "times transformers", "of the memory limit"))
