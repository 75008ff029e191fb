# A few seconds' taste of separation.yaml. Its init: pooling is a prior in favour of the target.
name: quick
task: {kind: separation, noise: 0.1}
dims: [8, 16, 32]
seeds: 8
arms:
  cnn:
    model: &net
      kind: cnn
      channels: {first: 2, middle: 2, last: 4}
      activations: {first: square, middle: identity, last: square}
      init: pooling
    training: {lr: 0.01, steps: 2000, restarts: 4}
  lcn:
    model: {<<: *net, kind: lcn}
    training: {lr: 0.01, steps: 4000, restarts: 4}
