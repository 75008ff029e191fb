# Convolutional kernels beside a plain one, on ten classes of 8 by 8 handwritten digits.
# First run `python write_data.py`. There is one d, so the result is n* and not an exponent.
name: image-kernel
task: {kind: images, file: digits.npz, test_rows: 400}
dims: [64]
samples: {min: 16, max: 724}
target_error: 0.07
seeds: 8
arms:
  plain:
    model: {kind: kernel, kappa: {kind: exp, sigma: 0.6}}
  one-layer:  # pooling by 2 leaves a map of 3 by 3
    model: {kind: image_kernel, whiten: false, layers: [{pooling: 2}]}
  two-layers:
    model: {kind: image_kernel, whiten: false, layers: [{pooling: 2}, {pooling: none}]}
  two-layers-whitened:
    model: {kind: image_kernel, layers: [{pooling: 2}, {pooling: none}]}
