"""The exact results and bounds of the two papers that nstar reproduces: `nstar theory`."""
