# The best row of cifar-10.yaml, with as many anchors as fit well within 8 GB. It reads the same file.
name: cifar-10-large
task: {kind: images, file: cifar-10-python.tar.gz}
dims: [3072]
samples: [50000]
test_samples: 10000
seeds: 1
arms:
  exp-exp:
    model: {kind: image_kernel, anchors: [128, 5120]}
    training: {dtype: float32}
