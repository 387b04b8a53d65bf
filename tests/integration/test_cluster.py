"""A real S3 server and a real Dask cluster, all on loopback."""

import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import boto3
import pytest

from tests.integration.tools import eventually, free_port, running
from tests.support.backend import Backend, Handler, by_id
from tests.support.link import Link
from tests.support.machine import SCENARIOS
from tests.support.sessions import MINUTE, Session, write_many
from tests.test_nightly import as_cron_would

BIN = Path(sys.executable).parent
SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
URL = "s3://archive/dev"
#: The real command, cutting the work finer so that a small archive makes many tasks.
FINE_GRAINED = """
import sys
from replay.cli import main
from replay.store import batches, refresh
batches.BATCH_EVENTS, refresh.CHUNK_BYTES = 200, 600_000
sys.exit(main())
"""


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("archive"), free_port()
    write_many(folder / "many", 1010, MINUTE)
    for file in SCENARIOS.glob("*/*/sessions/**/*.jsonl"):
        for copy in ("laptop", "odd name?#%20"):
            (target := folder / copy / file.relative_to(SCENARIOS)).parent.mkdir(
                parents=True, exist_ok=True
            )
            target.write_bytes(file.read_bytes())
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with running([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], env, port, **SILENT):
        s3 = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=env["AWS_ENDPOINT_URL"],
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
        )
        s3.create_bucket(Bucket="archive")
        for file in folder.rglob("*.jsonl"):
            s3.put_object(
                Bucket="archive", Key=f"dev/{file.relative_to(folder)}", Body=file.read_bytes()
            )
        yield folder, env, s3


class Cluster(ExitStack):
    """The workers get the bucket's credentials, and none of the backend's."""

    def __init__(self, env, folder):
        super().__init__()
        self.env = env | {
            "PATH": os.defpath,
            "HOME": str(folder),
            "DASK_TEMPORARY_DIRECTORY": str(folder),
        }
        port = free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        flags = [
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        self.scheduler = self.enter_context(
            running([BIN / "dask", "scheduler", *flags], self.env, port, **SILENT)
        )

    def add_worker(self, *flags):
        port = free_port()
        flags += ("--host", "127.0.0.1", "--worker-port", port, "--nthreads", 1, "--no-nanny")
        command = [
            BIN / "dask",
            "worker",
            self.address,
            *flags,
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        return self.enter_context(running(command, self.env, port, **SILENT))


@pytest.fixture
def cluster(archive, tmp_path):
    with Cluster(archive[1], tmp_path) as cluster:
        yield cluster


def test_a_cluster_reading_a_bucket_equals_a_local_run(archive, cluster, new_machine):
    folder, env, s3 = archive
    local, remote = new_machine(), new_machine()
    remote.env |= env
    remote.command = [sys.executable, "-c", FINE_GRAINED]
    workers = [cluster.add_worker(), cluster.add_worker()]
    on_cluster = URL, "--scheduler", cluster.address

    by = "--by", "day,model,purpose"
    assert remote.json("report", *on_cluster, *by) == local.json("report", folder, *by)
    remote.run("export", *on_cluster, "--settle", "0", "-o", "s3://archive/out/all.zip")
    local.run("export", folder, "--settle", "0", "-o", "all.zip")
    exported = s3.get_object(Bucket="archive", Key="out/all.zip")["Body"].read()
    assert exported == (local.home / "all.zip").read_bytes()
    assert remote.total("s3://archive/out/all.zip") == local.total(folder)

    remote.backend.fault = lambda *_: len(remote.backend.posts) == 100 and workers[0].kill()
    account = remote.upload(*on_cluster)
    local.upload(folder)
    assert (workers[0].poll(), account["files_read"]) == (-9, 0)
    assert account["files"] > 1000
    assert by_id(remote.backend.spans) == by_id(local.backend.spans)
    assert len(remote.backend.spans) == len(local.backend.spans)


def test_a_part_that_rots_unseen_is_rebuilt_also_on_a_cluster(cluster, machine):
    cluster.add_worker()
    tokens = write_many(machine.sessions, 2)
    machine.total()
    [part] = machine.data.glob("store/usual/*.parquet")
    before = part.stat()
    part.write_bytes(b"x" * before.st_size)
    os.utime(part, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "damaged" in machine.run("upload", "--scheduler", cluster.address, code=75).stderr
    machine.upload("--scheduler", cluster.address)
    assert machine.backend.tokens == tokens


def test_a_worker_killed_while_reading_loses_nothing(archive, cluster, machine):
    machine.env |= archive[1]
    machine.command = [sys.executable, "-c", FINE_GRAINED]
    doomed, _ = cluster.add_worker(), cluster.add_worker()
    reading = machine.start("report", URL, "--scheduler", cluster.address, "--format", "csv")
    eventually(lambda: any(machine.data.glob("store/*/*.parquet")))
    doomed.kill()
    assert reading.communicate()[0] == machine.run("report", archive[0], "--format", "csv").stdout


def test_a_worker_with_another_version_is_named(cluster, machine):
    cluster.add_worker("--preload", "import replay; replay.__version__ = '9.9'")
    assert "has replay 9.9" in machine.run("report", "--scheduler", cluster.address, code=1).stderr


def test_what_cannot_be_reached_is_told(archive, machine):
    machine.env |= archive[1]
    nobody = f"127.0.0.1:{free_port()}"
    assert (
        "no Dask scheduler"
        in machine.run("report", "--scheduler", f"tcp://{nobody}", code=75).stderr
    )
    assert URL in machine.run("report", URL, code=75, AWS_ENDPOINT_URL=f"http://{nobody}").stderr
    assert "no such" in machine.run("report", "s3://archive/nothing", code=2).stderr
    assert "hunter2" not in machine.run("report", "s3://me:hunter2@archive", code=2).stderr


def test_an_unreachable_gcs_or_azure_store_means_try_later(machine):
    nobody = f"127.0.0.1:{free_port()}"
    gcs = f"endpoint_override={nobody}&scheme=http&retry_limit_seconds=1"
    machine.run("report", f"gs://anonymous@archive/dev?{gcs}", code=75)
    azure = f"abfs://acme@{nobody}/archive/dev?enable_tls=false&credential_kind=anonymous"
    # The container is the first part of the path, which an empty one would hide.
    assert f"{nobody}/acme/archive'" in machine.run("report", azure, code=75).stderr


def test_denied_access_needs_a_person(archive, new_machine):
    machine = new_machine(denying := Backend())
    denying.RequestHandlerClass = type(
        "Denying", (Handler,), dict.fromkeys(("do_GET", "do_HEAD"), lambda self: self.reply(403))
    )
    told = machine.run(
        "report", URL, code=1, **archive[1] | {"AWS_ENDPOINT_URL": denying.url}
    ).stderr
    assert URL in told and "ACCESS_DENIED" in told


@pytest.mark.parametrize("lost", ["worker", "scheduler"])
def test_losing_the_whole_cluster_means_try_later(archive, cluster, machine, lost):
    machine.env |= archive[1]
    machine.command = [sys.executable, "-c", FINE_GRAINED]
    worker = cluster.add_worker()
    reading = machine.start("report", URL, "--scheduler", cluster.address)
    eventually(lambda: any(machine.data.glob("store/*/*.parquet")))
    (worker if lost == "worker" else cluster.scheduler).kill()
    told = reading.communicate(timeout=120)[1]
    assert reading.returncode == 75 and "Traceback" not in told, told
    account = machine.upload(URL, "--dry-run")
    assert account["files_read"] < account["files"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_export_leaves_a_whole_object(archive, machine, ending):
    _, env, s3 = archive
    noise = random.Random(1)
    session = Session()
    for _ in range(6000):
        session.user(" ".join(noise.randbytes(4).hex() for _ in range(450))).reply()
    session.write(machine.sessions)
    machine.run("export", "-o", url := f"s3://archive/{ending.name}/all.zip", **env)
    s3_server = SimpleNamespace(
        server_address=("127.0.0.1", urlsplit(env["AWS_ENDPOINT_URL"]).port)
    )
    with Link(s3_server, bits_a_second=40_000_000) as link:
        export = machine.start(
            "export", "--with-content", "-o", url, **env | {"AWS_ENDPOINT_URL": link.url}
        )
        eventually(lambda: link.carried > 200_000, 120)
        export.send_signal(ending)
        export.communicate()
    assert machine.json("inspect", url, **env)["manifest"]["spans"] == 18_001
    assert s3.list_objects_v2(Bucket="archive", Prefix=ending.name)["KeyCount"] == 1


def test_a_job_exports_into_a_bucket_with_its_own_credentials(archive, machine):
    write_many(machine.sessions, 1)
    line = machine.run(
        "schedule",
        "--kind",
        "cron",
        "--export",
        "s3://archive/drop",
        "--user",
        "erin",
        **archive[1],
    )
    assert as_cron_would(line.stdout).stderr == ""
    [sender] = machine.json("inspect", "s3://archive/drop", **archive[1])["senders"]
    assert (sender["user"], sender["bundles"]) == ("erin", 1)
