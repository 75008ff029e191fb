# The wider a convolutional kernel pools, the fewer samples it needs for a shift-invariant target.
name: pooling-width
task: {kind: local, noise: 0.3}
dims: [24]
samples: {min: 2, max: 724}
statistic: mean
seeds: 16
arms:
  width-1:
    model: {kind: conv_kernel, patch: 4, pooling: none}
  width-2:
    model: {kind: conv_kernel, patch: 4, pooling: {kind: box, width: 2}}
  width-4:
    model: {kind: conv_kernel, patch: 4, pooling: {kind: box, width: 4}}
  width-8:
    model: {kind: conv_kernel, patch: 4, pooling: {kind: box, width: 8}}
  width-24:
    model: {kind: conv_kernel, patch: 4, pooling: global}
