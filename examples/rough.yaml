# Shifts also save a kernel samples on a target with a jump, which has harmonics of every degree.
name: rough
task: {kind: invariant, group: {kind: cyclic}, target: rough, threshold: 0.7, noise: 0.3}
dims: [4, 6]
samples: {min: 2, max: 2048}
target_error: 0.4
seeds: 16
arms:
  plain:
    model: {kind: kernel, kappa: {kind: laplace, sigma: 1}}
  invariant:
    model: {kind: kernel, kappa: {kind: laplace, sigma: 1}, group: {kind: cyclic}}
