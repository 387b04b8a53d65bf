import os
import subprocess
import sys

from tests.support.machine import ROOT


def test_an_offline_install_from_the_wheelhouse_works(machine, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    install = ["install", "--quiet", "--no-index", "--find-links", ROOT / "wheelhouse", "pi-replay"]
    env = {"PIP_CONFIG_FILE": os.devnull}
    subprocess.run([tmp_path / "venv/bin/pip", *install], check=True, env=env)
    machine.command = [tmp_path / "venv/bin/replay"]
    assert "Sent 0 spans in 0 requests" in machine.run("demo").stdout
    assert (
        "function overview("
        in machine.run("report", ROOT / "sample_sessions", "--format", "html").stdout
    )
    machine.run("install", "--agent", "pi")
    told = machine.run("report", "--scheduler", "tcp://127.0.0.1:1", code=2).stderr
    assert "pip install 'pi-replay[dask]'" in told
