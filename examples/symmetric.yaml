# Averaging a kernel over all d! permutations gains about the dimension ratio R_K, not d!.
name: symmetric
task: {kind: invariant, group: {kind: symmetric}, degree: 4, noise: 0.3}
dims: [3, 4, 5, 6, 7]
samples: {min: 2, max: 2048}
seeds: 16
arms:
  plain:
    model: {kind: kernel, kappa: {kind: exp, sigma: 0.5}}
  invariant:
    model: {kind: kernel, kappa: {kind: exp, sigma: 0.5}, group: {kind: symmetric}}
