# Odd or even? On digits rolled by a random number of rows, averaging over the 8 shifts saves samples.
# First run `python write_data.py`. There is one d, so the result is the gain and not an exponent.
name: rolled-digits
task: {kind: table, file: rolled-digits.npz, standardize: false, test_rows: 500}
dims: [64]
samples: {min: 16, max: 1297}
target_error: 0.4
arms:
  plain:
    model: {kind: kernel, kappa: {kind: exp, sigma: 0.6}}
  averaged:
    model: {kind: kernel, kappa: {kind: exp, sigma: 0.6}, group: {kind: cyclic, step: 8}}
