# The estimator of eq. (6) on the CNN of Theorem 5.2: what the P-norm penalty does to norm and error.
name: penalty
task: {kind: separation, noise: 0.5}
dims: [32]
samples: [64, 128, 256, 512, 1024, 2048, 4096]
seeds: 12
arms:
  penalty-0:
    model: &net
      kind: cnn
      channels: {first: 4, middle: 2, last: 4}
      activations: {first: relu2, middle: relu, last: relu2}
      init: pooling
    training: &adam {lr: 0.01, steps: 2000, restarts: 8, output_bound: 10, loss_bound: 21}
  penalty-0.003:
    model: *net
    training: {<<: *adam, penalty: 0.003}
  penalty-0.03:
    model: *net
    training: {<<: *adam, penalty: 0.03}
  penalty-0.1:
    model: *net
    training: {<<: *adam, penalty: 0.1}
