# The six rows of Bietti's CIFAR-10 table. Not rerun: each row takes thousands of core-hours.
# Put cifar-10-python.tar.gz beside this spec, use a GPU with 48 GiB of memory, and raise
# NSTAR_MAX_TRIAL_MEMORY and NSTAR_JOB_SECONDS. `nstar plan` gives the cost of smaller samples.
name: cifar-10
task: {kind: images, file: cifar-10-python.tar.gz}
dims: [3072]
samples: [1000, 10000, 50000]
test_samples: 10000
target_error: 0.2
seeds: 1
arms:
  exp-exp:
    model:
      kind: image_kernel
      layers:
        - {kappa: {kind: exp, sigma: 0.6}, pooling: 2}
        - {kappa: {kind: exp, sigma: 0.6}, pooling: 5}
  exp-poly3:
    model:
      kind: image_kernel
      layers:
        - {kappa: {kind: exp, sigma: 0.6}, pooling: 2}
        - {kappa: {kind: polynomial, degree: 3}, pooling: 5}
  exp-poly2:
    model:
      kind: image_kernel
      layers:
        - {kappa: {kind: exp, sigma: 0.6}, pooling: 2}
        - {kappa: {kind: polynomial, degree: 2}, pooling: 5}
  poly2-exp:
    model:
      kind: image_kernel
      layers:
        - {kappa: {kind: polynomial, degree: 2}, pooling: 2}
        - {kappa: {kind: exp, sigma: 0.6}, pooling: 5}
  poly2-poly2:
    model:
      kind: image_kernel
      layers:
        - {kappa: {kind: polynomial, degree: 2}, pooling: 2}
        - {kappa: {kind: polynomial, degree: 2}, pooling: 5}
  exp-linear:
    model:
      kind: image_kernel
      layers:
        - {kappa: {kind: exp, sigma: 0.6}, pooling: 2}
        - {kappa: {kind: linear}, pooling: 5}
