# With any downsampling, a unit of layer 4 sees all 16 inputs. With none it sees 5, and the error stops at 1/7.
name: downsampling
task: {kind: sparse, function: product, coordinates: [0, -1]}
dims: [16]
samples: [256, 2048]
seeds: 4
arms:
  stride:
    model: &net {kind: cnn, downsample: stride, depth: 4, filter: 2, channels: 8, activations: relu, init: uniform, initial_bias: 0.5}
    training: &adam {optimizer: adam, lr: 0.01, schedule: cosine, steps: 3000, batch_size: 64, restarts: 3}
  average:
    model: {<<: *net, downsample: average}
    training: *adam
  max:
    model: {<<: *net, downsample: max}
    training: *adam
  none:
    model: {<<: *net, downsample: none}
    training: *adam
