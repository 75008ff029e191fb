"""Ray's own fake autoscaling cluster, as a process: it stays until it is killed with its family.

`AutoscalingCluster` runs `ray stop --force` as it starts, which would end every Ray on the machine,
and reads a file that Ray's wheel lacks. So its `ray` commands are replaced, and so is that file.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil

from nstar.settings import Settings
from nstar_services.guards import guard_ray

NODE = {"node_config": {}, "min_workers": 0}
SMALL = {"object_store_memory": 80 * 2**20}
NODE_TYPES = {
    "cpu": NODE | {"resources": {"CPU": 1, **SMALL}, "max_workers": 2},
    "gpu": NODE | {"resources": {"GPU": 1, **SMALL}, "max_workers": 1},
}


def main(version, port):
    guard_ray(Settings(), embedded=True)
    import ray.cluster_utils
    from ray.scripts import scripts

    base = {
        "cluster_name": "fake",
        "max_workers": 3,
        "provider": {
            "type": "external",  # by its own name, it would read that file too
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 0.2,
        "docker": {},
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
        "rsync_exclude": [],
        "rsync_filter": [],
    }
    for step in ("initialization", "setup", "head_setup", "worker_setup"):
        base[f"{step}_commands"] = []
    base |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}

    def run(command, env=None):
        if command[1] == "start":  # in this process, where the guards are
            os.environ.update(env)
            own = [f"--port={port}", f"--temp-dir={Path.cwd()}", "--include-dashboard=false"]
            patch.stop()
            scripts.cli.main([*command[1:], *own], standalone_mode=False)

    with mock.patch("builtins.open", mock.mock_open(read_data=json.dumps(base))):
        cluster = ray.cluster_utils.AutoscalingCluster(
            {"CPU": 0, **SMALL}, NODE_TYPES, autoscaler_v2=version == "v2"
        )
    (patch := mock.patch.object(subprocess, "check_call", run)).start()
    cluster.start()
    print("node is up", flush=True)
    signal.pause()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    finally:  # `ray start` leaves its processes behind, even if it fails
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
