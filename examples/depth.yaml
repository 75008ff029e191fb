# The first and last of 16 inputs meet only in layer 4. A shallower CNN stops at an error of 1/7.
name: depth
task: {kind: sparse, function: product, coordinates: [0, -1]}
dims: [16]
samples: [32, 64, 128, 256, 512, 1024, 2048, 4096]
seeds: 8
arms:
  depth-2:
    model: &net {kind: cnn, depth: 2, filter: 2, channels: 4, activations: relu, init: uniform, initial_bias: 0.5}
    training: &adam {optimizer: adam, lr: 0.01, schedule: cosine, steps: 2000, batch_size: 64, restarts: 12}
  depth-3:
    model: {<<: *net, depth: 3}
    training: *adam
  depth-4:
    model: {<<: *net, depth: 4}
    training: *adam
