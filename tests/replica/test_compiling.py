import contextlib

import pytest

from serve_app.config.server import ModelConfig
from serve_app.replica import compiling


@pytest.mark.parametrize(
    ("kernels", "driver", "compiles"),
    [
        (["cpu"], True, True),
        (["auto"], False, True),
        (["auto"], True, False),
        (["gpu", "reference"], False, False),
        (["gpu", "cpu"], True, True),
        ([], False, False),
    ],
)
def test_compilers_start_only_where_a_model_may_run_on_the_cpu(monkeypatch, kernels, driver, compiles):
    started = []
    monkeypatch.setattr("shutil.which", lambda name: name if driver else None)
    monkeypatch.setattr(compiling, "allowed_cores", lambda: 3)
    monkeypatch.setattr(
        compiling, "precompiling", lambda cores: contextlib.nullcontext(started.append(cores))
    )
    with compiling.compiling_ahead([ModelConfig(model="org/model", kernels=each) for each in kernels]):
        assert started == ([3] if compiles else [])
