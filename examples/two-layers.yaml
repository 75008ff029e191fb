# The four rows of Bietti's two-layer table: n* grows as O², O, 1 and 1, for O = d / 3 positions.
name: two-layers
task: {kind: interaction, patch: 3, noise: 0.3}
dims: [9, 12, 18, 24]
samples: {min: 2, max: 2048}
seeds: 12
arms:
  row-1:
    model: &layers
      {kind: conv_kernel, patch: 3, stride: 3, centred: true, second_layer: {pooling: none}}
  row-2:
    model: {<<: *layers, second_layer: {pooling: global}}
  row-3:
    model: {<<: *layers, pooling: global, second_layer: {pooling: global}}
  row-4:
    model: {<<: *layers, pooling: global, second_layer: {patch: 1}}
