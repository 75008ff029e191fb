# On real data, useless features cost a kernel samples in proportion, and the lasso almost none.
# First run `python write_data.py`. The table has 30 features; the rest of d is noise.
name: cancer
task: {kind: table, file: cancer.csv, target: benign, test_rows: 207}
dims: [64, 128, 256, 512]
samples: {min: 8, max: 362}
target_error: 0.4
seeds: 24
arms:
  kernel:
    model: {kind: kernel, kappa: {kind: exp, sigma: 1}}
  lasso:
    model: {kind: linear, method: lasso}
