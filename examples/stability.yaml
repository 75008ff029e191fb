# Averaging a kernel over small deformations saves samples beyond what the shifts among them save.
name: stability
task: {kind: invariant, group: {kind: deformation, epsilon: 2}, degree: 4, noise: 0.3}
dims: [6]
samples: {min: 2, max: 1024}
seeds: 16
arms:
  plain:
    model: {kind: kernel, kappa: {kind: exp, sigma: 0.5}}
  shifts:  # the control: this target is exactly invariant to shifts
    model: {kind: kernel, kappa: {kind: exp, sigma: 0.5}, group: {kind: cyclic}}
  deformations:
    model: {kind: kernel, kappa: {kind: exp, sigma: 0.5}, group: {kind: deformation, epsilon: 2}}
