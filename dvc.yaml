# `dvc repro` adds the photos in `data.source`, then sweeps if they or the settings have changed.
stages:
  ingest:
    cmd: plantlab data add
    # plantlab finds what is new faster than DVC can hash thousands of loose files.
    always_changed: true
    params:
      - data
    outs:
      - dataset-versions:
          persist: true
  sweep:
    cmd: plantlab sweep
    deps:
      - dataset-versions
    params:
      - preset
      - sweep
      - train
      - networks
      - search
      - presets
    outs:
      - sweep-results/curves.csv:
          cache: false
      - sweep-results/confusion.csv:
          cache: false
    metrics:
      - sweep-results/metrics.json:
          cache: false

plots:
  - Validation scores of the winner:
      x: epoch
      y:
        sweep-results/curves.csv: [val_accuracy, val_macro_f1]
  - Losses of the winner:
      x: epoch
      y:
        sweep-results/curves.csv: [train_loss, val_loss]
  - sweep-results/confusion.csv:
      title: The winner on the test split
      template: confusion
      x: predicted
      y: actual
