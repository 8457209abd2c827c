# A preset overrides these settings, and `--set key=value` overrides both.
# docs/settings.md lists every key.

format: 1
name: plantlab # of the MLflow experiment and the registered model
preset: default

data:
  source: photos # a directory with a subdirectory per class, an archive, or an s3:// prefix
  classes: [] # such as [healthy, rust]; after the first version, photos of any other class are held
  aliases: {} # alternative class names, such as {EB: Tomato_Early_blight}
  healthy: null # such as [healthy, "0"]; by default, the classes whose names say so
  domain: lab
  split: {train: 0.65, val: 0.10, gate: 0.15, test: 0.10, seed: 0}

sweep:
  networks: [ea-hfa, pltransformer] # and any timm names, as baselines
  budget: 4h # for the whole sweep; `none` runs everything at full length
  trials: 40 # per network, at most
  trial_members: head # with a frozen transformer, trials train only the head; or all
  trial_share: 0.25 # a trial's duration, as a fraction of a full run
  finalists: 2 # per network
  seeds: [42, 123, 456]

# While `plantlab up` runs, the inbox is polled on this schedule.
retrain:
  schedule: "0 * * * *" # cron; or none
  timezone: UTC
  inbox: inbox # a directory, or an s3:// prefix
  min_photos: 50 # new labelled photos needed to train a challenger
  mode: warm # fine-tune the champion; or sweep

# The largest regressions, beyond sampling noise, that a promoted model may have.
gate: {domain_tolerance: 0.01, class_tolerance: 0.05, earlier_tolerance: 0.01}

registry:
  onnx: true # store an ONNX file with each winner, which `predict` runs sooner and faster on a CPU

# Training hyperparameters for every network, unless it has its own value under `networks`.
train:
  epochs: 12
  min_steps: 1000 # on a small dataset, an epoch makes several passes
  batch_size: 32
  lr: 0.001
  image_size: 224
  framing: whole # the whole photo, resized; or center, for its central square

# Each network's own settings, and any key of `train` that differs for it.
networks:
  ea-hfa:
    backbone: mobilenetv3_large_100.ra_in1k # the `large` preset has ResNet-50, and learning rates for it
    transformer: auto # a frozen DINOv2 beside the backbone, sized to the dataset; a timm name; or none
    width: 64
    k: [256, 128, 64, 32] # for 224 px; scaled with area at other sizes
    local_scores: true # with a low alpha, this puts the chosen points on lesions
    alpha: 0.05
    t_start: 10
    t_end: 1
    t_shape: linear
    epochs: 4
    min_steps: 600
    lr: 0.003
    backbone_lr_scale: 0.6
    image_size: 160
    start_size: 0.6 # progressive resizing starts at this fraction of image_size
    zoom: 1
  pltransformer:
    width: 36 # the `large` preset has the paper's size
    depths: [1, 1, 2, 1]
    dilations: [1, 2, 3]
    head_dropout: 0.1
    epochs: 30 # it is trained from scratch
    optimizer: muon
    batch_size: 64
    min_steps: 500
    lr: 0.006
    weight_decay: 0.2
    image_size: 128
    start_size: 0.75
    zoom: 1

# The hyperparameter search space: a list of choices, or a range. Any key above can go here.
search:
  all:
    lr: {low: 0.0003, high: 0.003, log: true}
  ea-hfa:
    lr: {low: 0.001, high: 0.006, log: true}
    k: [[64, 32, 16, 8], [128, 64, 32, 16], [256, 128, 64, 32], [512, 256, 128, 48]]
    alpha: {low: 0.02, high: 1.0, log: true}
    t_start: {low: 2, high: 20, log: true}
    t_end: {low: 0.5, high: 2, log: true}
    t_shape: [linear, cosine, exponential]
  pltransformer:
    lr: {low: 0.002, high: 0.012, log: true}
    dilations: [[1], [2], [3], [1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 5], [1, 2, 3, 4]]

# For `plantlab study NAME`, beside the built-in ones. Each variant runs with every seed.
studies:
  image-size:
    title: What larger images gain
    variants:
      128 px: {image_size: 128}
      224 px: {image_size: 224}

presets:
  # Small networks on small images: a laptop, in minutes.
  quick:
    sweep: {budget: 30m, trials: 6, trial_start_size: 0.5}
    train: {lr: 0.003, min_steps: 400, zoom: 1}
    networks:
      ea-hfa: {transformer: none, image_size: 128, start_size: 1, epochs: 5, backbone_lr_scale: 0.3}
      pltransformer: {image_size: 64, start_size: 1, epochs: 6, min_steps: 200, lr: 0.006}
    search:
      all:
        lr: {low: 0.001, high: 0.006, log: true}
      pltransformer:
        lr: {low: 0.002, high: 0.012, log: true}

  # The papers' backbone and size, and longer runs on larger images. It needs a GPU.
  large:
    train: {lr: 0.001, min_steps: 1000, image_size: 224, start_size: 1, zoom: 1.3}
    networks:
      ea-hfa:
        {backbone: resnet50.tv_in1k, transformer: none, width: 128, backbone_lr_scale: 0.3, epochs: 12}
      pltransformer: {width: 72, depths: [2, 4, 4, 2], epochs: 40, lr: 0.006}
    search:
      all:
        lr: {low: 0.0003, high: 0.003, log: true}
      pltransformer:
        lr: {low: 0.002, high: 0.012, log: true}

  # Stronger pretrained networks, for field photos. A sweep needs a GPU, or hours.
  field:
    sweep: {networks: [vit_base_patch14_dinov2.lvd142m, ea-hfa]}
    train: {lr: 0.001, min_steps: 1000, image_size: 224, start_size: 1, zoom: 1.3}
    networks:
      ea-hfa: {backbone: convnext_tiny.fb_in22k, width: 128, backbone_lr_scale: 0.1, epochs: 8}
      vit_base_patch14_dinov2.lvd142m:
        {frozen: 0.75, backbone_lr_scale: 0.05, epochs: 4, min_steps: 300, batch_size: 16}
      pltransformer: {width: 72, depths: [2, 4, 4, 2], epochs: 40, lr: 0.006}
    search:
      all:
        lr: {low: 0.0003, high: 0.003, log: true}
      pltransformer:
        lr: {low: 0.002, high: 0.012, log: true}

  # Each network as published. On a CPU this takes weeks.
  paper:
    sweep: {budget: none}
    train:
      optimizer: adam
      precision: float32 # neither paper mentions mixed precision
      min_steps: 0
      lr: 0.0001
      backbone_lr_scale: 1
      warmup: 0
      label_smoothing: 0
      image_size: 224
      start_size: 1
      zoom: 1
      flips: horizontal
      framing: center
    networks:
      ea-hfa:
        backbone: resnet50.tv_in1k
        transformer: none
        width: 512
        k: [256, 128, 64, 32]
        local_scores: false
        alpha: 0.4
        t_start: 10
        t_end: 1
        t_shape: linear
        epochs: 150
        batch_size: 128
        weight_decay: 0.0001
        final_lr_scale: 0.1
        crop: 0.875
        jitter: 0
        normalize: dataset
      pltransformer:
        width: 72
        depths: [2, 4, 4, 2]
        dilations: [1, 2, 3]
        head_dropout: 0.5
        epochs: 200
        passes: 4
        batch_size: 64
        weight_decay: 0
        final_lr_scale: 1
        rotation: 30
        jitter: 0.2
    search:
      all:
        lr: {low: 0.00003, high: 0.0003, log: true}

  # Tiny networks that download nothing, for the synthetic sample and for trying changes.
  debug:
    sweep: {budget: 290s, trials: 4, trial_share: 0.4, seeds: [42, 123]}
    registry: {onnx: false}
    train:
      {epochs: 6, min_steps: 0, batch_size: 16, image_size: 64, start_size: 1, zoom: 1.3, lr: 0.002}
    networks:
      ea-hfa: {backbone: resnet10t, pretrained: false, width: 32}
      pltransformer: {width: 12, depths: [1, 1, 1, 1]}
