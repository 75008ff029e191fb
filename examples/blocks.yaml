# Swapping each pair of inputs makes a group of 2^(d/2) members, but a kernel gains far less.
name: blocks
task: {kind: invariant, group: {kind: block, length: 2}, degree: 3, noise: 0.3}
dims: [4, 6, 8, 10]
samples: {min: 2, max: 2048}
seeds: 16
arms:
  plain:
    model: {kind: kernel, kappa: {kind: exp, sigma: 0.577}}
  invariant:
    model: {kind: kernel, kappa: {kind: exp, sigma: 0.577}, group: {kind: block, length: 2}}
