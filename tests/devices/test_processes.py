import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support import assert_close, assert_identical, parameters, planted

import probdr

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_sharded_tests_pass_on_four_devices():
    """The number of devices is fixed when JAX starts, so they need a process of their own."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("test_sharded.py"),
    ]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=550)
    assert run.returncode == 0, run.stdout[-5000:]
    assert "skipped" not in run.stdout


def test_a_mesh_may_have_one_device(rng):
    x, mesh = planted(rng), jax.make_mesh((1,), ("rows",))
    shard = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    for model in (probdr.PPCA(2), probdr.ClassicalMDS(2)):
        assert_close(model.fit(shard).transform(shard), model.fit(x).transform(x), 1e-5)


@pytest.mark.slow
def test_two_processes_get_the_fit_of_one(tmp_path):
    example = [sys.executable, ROOT / "examples" / "distributed.py", tmp_path]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    subprocess.run([*example, "--simulate"], env=environment, check=True, timeout=100)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        launch = [*example, "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", "2", "--id"]
    processes = [subprocess.Popen([*launch, i], env=environment, stdout=subprocess.PIPE, text=True) for i in "01"]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "Process 1 of 2 read part-1.npy, part-3.npy\n" in outputs[1]

    x = np.vstack([np.load(file) for file in sorted(tmp_path.glob("part-*.npy"))])
    for name, model in [("pca", probdr.PCA(3)), ("ica", probdr.ICA(3))]:
        first, second = (probdr.load(tmp_path / f"{name}-{i}.npz") for i in "01")
        assert_identical(first, second)
        assert_close(parameters(first), parameters(model.fit(x)), 1e-4)
