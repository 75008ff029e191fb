"""The commands that run until they are stopped."""

import sys
from typing import Annotated

import typer

from nstar_cli.options import DataDir, Plugins, settings_with
from nstar_cli.output import say

Host = Annotated[str, typer.Option(help="Where the API listens. Beyond loopback, set NSTAR_TOKEN.")]
Port = Annotated[int, typer.Option(help="The API's port.")]


def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    mlflow_port: Annotated[int, typer.Option(help="MLflow's port.")] = 5000,
    mlflow_host: Annotated[
        str, typer.Option(help="Where MLflow listens. It has no login, so mind who can reach it.")
    ] = "127.0.0.1",
    plugins: Plugins = None,
    data_dir: DataDir = None,
) -> None:
    """Run the API, the workers and the MLflow UI on this machine."""
    from nstar.plugins.loading import describe_apart, gathered
    from nstar_api.access import require_token
    from nstar_services.supervisor import children, services

    settings = settings_with(plugins=plugins, data_dir=data_dir)
    require_token(settings, host)
    describe_apart(gathered(settings.plugins))  # a faulty one is named now, and not only in a log
    services.serve(
        settings,
        api_command=children.module("nstar_cli", "api", f"--host={host}", f"--port={port}"),
        host=host,
        port=port,
        mlflow_port=mlflow_port,
        mlflow_host=mlflow_host,
        announce=say,
    )


def api(host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Run the API alone, for a cluster whose head runs the dispatcher."""
    from nstar_api import server

    server.serve(settings_with(), host=host, port=port)


def node(
    context: typer.Context,
    head: Annotated[bool, typer.Option("--head", help="Start the head of a new cluster.")] = False,
    dispatcher: Annotated[
        bool, typer.Option(help="Run the dispatcher and the exporter beside a head.")
    ] = True,
    plugins: Plugins = None,
) -> None:
    """Run one node of a Ray cluster. Other options, such as --address, go to `ray start`."""
    from nstar_services.supervisor import services

    settings = settings_with(plugins=plugins)
    services.node(settings, head=head, dispatcher=dispatcher, ray_args=context.args, announce=say)


def ui(
    port: Annotated[int, typer.Option(help="MLflow's port.")] = 5000,
    browser: Annotated[bool, typer.Option(help="Open it in a browser.")] = True,
) -> None:
    """Open the MLflow UI on what has been run."""
    import threading
    import webbrowser

    from nstar_services.supervisor import services

    def opened(url: str) -> None:
        print(url, flush=True)
        if browser and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=[url]).start()

    services.ui(settings_with(), port=port, announce=say, on_ready=opened)
