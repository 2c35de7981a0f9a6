"""S3 servers on the loopback address: a mock, and SeaweedFS. Each yields its endpoint, and takes the key `test`."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from moto.server import ThreadedMotoServer


@contextmanager
def mock_server():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


def _free_ports(names):
    with ExitStack() as sockets:
        return {name: sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}


@contextmanager
def seaweed_server(program, folder):
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = _free_ports(f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc"))
    options = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3.port.iceberg": 0}
    options |= {"dir": folder, "s3.config": folder / "s3.json", "master.volumeSizeLimitMB": 1024, "volume.max": 32}
    command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in (options | ports).items())]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 120
            while not _is_listening(ports["s3.port"]):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            server.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
