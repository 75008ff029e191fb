# The six rows of Bietti's CIFAR-10 table, with anchors. Put cifar-10-python.tar.gz beside this
# spec, from https://www.cs.toronto.edu/~kriz/cifar.html. The features take 11 GiB of disk.
name: cifar-10
task: {kind: images, file: cifar-10-python.tar.gz}
dims: [3072]
samples: [500, 1000, 2000, 4000, 7000, 10000, 20000, 35000, 50000]
test_samples: 10000
target_error: 0.3
seeds: 3
arms:
  exp-exp:
    model:
      kind: image_kernel
      anchors: &anchors [256, 2048]
      layers:
        - &exp {kappa: {kind: exp, sigma: 0.6}, pooling: 2}
        - {kappa: {kind: exp, sigma: 0.6}, pooling: 5}
    training: &single {dtype: float32}
  exp-poly3:
    model:
      kind: image_kernel
      anchors: *anchors
      layers: [*exp, {kappa: {kind: polynomial, degree: 3}, pooling: 5}]
    training: *single
  exp-poly2:
    model:
      kind: image_kernel
      anchors: *anchors
      layers: [*exp, {kappa: {kind: polynomial, degree: 2}, pooling: 5}]
    training: *single
  poly2-exp:
    model:
      kind: image_kernel
      anchors: *anchors
      layers:
        - &poly2 {kappa: {kind: polynomial, degree: 2}, pooling: 2}
        - {kappa: {kind: exp, sigma: 0.6}, pooling: 5}
    training: *single
  poly2-poly2:
    model:
      kind: image_kernel
      anchors: *anchors
      layers: [*poly2, {kappa: {kind: polynomial, degree: 2}, pooling: 5}]
    training: *single
  exp-linear:
    model:
      kind: image_kernel
      anchors: *anchors
      layers: [*exp, {kappa: {kind: linear}, pooling: 5}]
    training: *single
