"""The `ray` command behind the guards, as `nstar node` runs it."""

from importlib import import_module

from nstar.settings import load_settings
from nstar_services.guards import guard_mlflow, guard_ray

if __name__ == "__main__":
    guard_mlflow()  # for the jobs that are submitted to this node
    guard_ray(load_settings(), embedded=False)
    import_module("ray.scripts.scripts").main()
