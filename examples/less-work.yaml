# The arms of separation-no-prior.yaml in full, with halving, and with stop_loss.
name: less-work
task: {kind: separation, noise: 0.1}
dims: [8, 16, 32, 64]
seeds: 16
arms:
  cnn:
    model: &cnn
      kind: cnn
      channels: {first: 2, middle: 2, last: 4}
      activations: {first: square, middle: identity, last: square}
      init: balanced
    training: &short {lr: {scale: 0.06, power: -0.5, max: 0.01}, steps: 2000, restarts: 32}
  cnn-halving:
    model: *cnn
    training: {<<: *short, halving: {after: 0.125, keep: 0.5}}
  cnn-stop:
    model: *cnn
    training: {<<: *short, stop_loss: 0.004}
  noiseless:
    task: &noiseless {kind: separation}
    model: *cnn
    training: *short
  noiseless-stop-late:
    task: *noiseless
    model: *cnn
    training: {<<: *short, stop_loss: 1e-6}
  noiseless-stop-early:
    task: *noiseless
    model: *cnn
    training: {<<: *short, stop_loss: 1e-4}
  lcn:
    model: &lcn {<<: *cnn, kind: lcn}
    training: &long {<<: *short, steps: 4000}
  lcn-halving:
    model: *lcn
    training: {<<: *long, halving: {after: 0.125, keep: 0.5}}
