# The studies that every workspace has. They are written as under `studies` in params.yaml.

ea-hfa:
  title: EA-HFA against classic networks (Tables 2 and 4 to 7)
  overlay: random-7-1-2
  note: The recipe was chosen for EA-HFA, and not tuned for each baseline, which favours EA-HFA.
  variants:
    EA-HFA: {}
    VGG19: {network: vgg19.tv_in1k}
    MobileNetV2: {network: mobilenetv2_100.ra_in1k}
    DenseNet121: {network: densenet121.tv_in1k}
    ResNet-50: {network: resnet50.tv_in1k}
    ResNet-101: {network: resnet101.tv_in1k}
  published:
    plantvillage-tomato:
      EA-HFA: 99.29 ± 0.19
      VGG19: 99.85 ± 0.15
      MobileNetV2: 98.61 ± 0.11
      DenseNet121: 99.17 ± 0.23
      ResNet-50: 99.43 ± 0.07
      ResNet-101: 99.45 ± 0.14
    ai-challenger-tomato:
      EA-HFA: 97.82 ± 0.29
      VGG19: 97.51 ± 0.26
      MobileNetV2: 97.23 ± 0.04
      DenseNet121: 97.80 ± 0.15
      ResNet-50: 97.96 ± 0.41
      ResNet-101: 97.96 ± 0.33

ea-hfa-components:
  title: EA-HFA's components (Table 8)
  overlay: random-7-1-2
  note: >-
    Backbone alone keeps the four levels and the graph classifier. The paper's figure for it equals
    that of its plain ResNet-50, which the study ea-hfa trains.
  variants:
    EA-HFA: {}
    Backbone alone: {pan: false, alignment: false, selection: none}
    PAN: {alignment: false, selection: none}
    PAN and alignment: {selection: none}
    PAN and entropy attention: {alignment: false}
  published:
    ai-challenger-tomato:
      EA-HFA: 97.82 ± 0.29
      Backbone alone: 97.96 ± 0.41
      PAN: 97.51 ± 0.19
      PAN and alignment: 97.51 ± 0.34
      PAN and entropy attention: 97.86 ± 0.37

ea-hfa-strategies:
  title: EA-HFA's design choices (Table 9)
  overlay: random-7-1-2
  variants:
    EA-HFA: {}
    No position embedding: {position_embedding: false}
    Reduced K: {k: [128, 64, 32, 16]}
    No graph: {classifier: linear}
    T = 1: {t_start: 1, t_end: 1}
    T = 10: {t_start: 10, t_end: 10}
  published:
    ai-challenger-tomato:
      EA-HFA: 97.82 ± 0.29
      No position embedding: 97.71 ± 0.35
      Reduced K: 97.88 ± 0.21
      No graph: 97.57 ± 0.07
      T = 1: 97.80 ± 0.34
      T = 10: 97.73 ± 0.13

ea-hfa-selection:
  title: Low-entropy against mean-entropy points (Fig. 9)
  overlay: random-7-1-2
  faithfulness: true
  variants:
    Low entropy: {selection: low-entropy}
    Mean entropy: {selection: mean-entropy}

pltransformer:
  title: PLTransformer against other networks (Table 3)
  network: pltransformer
  overlay: random-7-2-1
  note: >-
    The paper names neither its baselines' sizes nor their pretraining. Here all start from scratch,
    as PLTransformer does, and the transformers are the sizes nearest to it. DilateFormer and
    DIC-Transformer are in neither timm nor torchvision. The recipe was chosen for PLTransformer,
    and not tuned for each baseline, which favours PLTransformer.
  variants:
    PLTransformer: {}
    AlexNet: {network: alexnet, pretrained: false}
    VGG11: {network: vgg11, pretrained: false}
    EfficientNet-B0: {network: efficientnet_b0, pretrained: false}
    SqueezeNet: {network: squeezenet1_1, pretrained: false}
    ViT-S: {network: vit_small_patch16_224, pretrained: false}
    Swin-T: {network: swin_tiny_patch4_window7_224, pretrained: false}
    DeiT-S: {network: deit_small_distilled_patch16_224, pretrained: false}
    Twins-S: {network: twins_svt_small, pretrained: false}
  published:
    plantvillage-16:
      PLTransformer: 99.93
      AlexNet: 84.32
      VGG11: 89.38
      EfficientNet-B0: 91.46
      SqueezeNet: 88.43
      ViT-S: 94.87
      Swin-T: 99.64
      DeiT-S: 96.33
      Twins-S: 98.92

pltransformer-significance:
  title: PLTransformer against Swin, in five runs each (Section 4.4)
  network: pltransformer
  overlay: random-7-2-1
  seeds: [42, 123, 456, 789, 1024] # the first three runs are also those of `pltransformer`
  note: >-
    The paper names no seeds. It applies Welch's t-test at the level 0.001, and the verdict here is
    at 0.05, so compare the p-value with 0.001.
  variants:
    PLTransformer: {}
    Swin-T: {network: swin_tiny_patch4_window7_224, pretrained: false}
  published:
    plantvillage-16: {PLTransformer: 99.91, Swin-T: 99.63}

pltransformer-components:
  title: PLTransformer's components (Table 4 and Fig. 7)
  network: pltransformer
  overlay: random-7-2-1
  variants:
    PLTransformer: {}
    No MRC: {mrc: false}
    No channel attention: {channel_attention: false}
  published:
    plantvillage-16: {PLTransformer: 99.95, No MRC: 98.77, No channel attention: 99.32}

pltransformer-dilations:
  title: PLTransformer's dilation rates (Fig. 8)
  network: pltransformer
  overlay: random-7-2-1
  variants:
    Rates 1, 2, 3: {dilations: [1, 2, 3]}
    Rate 1: {dilations: [1]}
    Rate 2: {dilations: [2]}
    Rate 3: {dilations: [3]}
    Rates 1, 2: {dilations: [1, 2]}
    Rates 2, 3, 4: {dilations: [2, 3, 4]}
    Rates 3, 4, 5: {dilations: [3, 4, 5]}
    Rates 1, 2, 3, 4: {dilations: [1, 2, 3, 4]}
  published:
    plantvillage-16:
      Rates 1, 2, 3: 99.95
      Rate 1: 99.21 to 99.26
      Rate 2: 99.21 to 99.26
      Rate 3: 99.21 to 99.26
      Rates 1, 2: 99.21
      Rates 2, 3, 4: 99.34
      Rates 3, 4, 5: 99.29
      Rates 1, 2, 3, 4: 99.51

pltransformer-folds:
  title: PLTransformer in five-fold cross-validation (Table 6)
  network: pltransformer
  overlay: random-7-2-1
  folds: 5
  variants:
    PLTransformer: {}
  published:
    plantvillage-16: {PLTransformer: 99.87}

pltransformer-plantdoc:
  title: PLTransformer on PlantDoc (Fig. 9)
  note: >-
    The paper uses PlantDoc's own training and test folders, and gives a validation score. Here copies
    of a photo stay in one split, and validation and gate photos are taken from training.
  network: pltransformer
  variants:
    PLTransformer: {}
  published:
    plantdoc: {PLTransformer: 83.47 on validation}

networks:
  title: EA-HFA and PLTransformer, on leaves that they have not seen
  variants:
    EA-HFA: {}
    PLTransformer: {network: pltransformer}

leakage:
  title: One recipe, split by leaf and split at random
  variants:
    By leaf: {overlay: none}
    At random: {overlay: random-7-1-2}

lab-to-field:
  title: Training on lab photos, field photos, or both
  variants:
    Lab only: {overlay: only-lab}
    Field only: {overlay: only-field}
    Lab and field: {overlay: none}

leave-one-out:
  title: Accuracy on a farm, season or variety that training has not seen
  note: >-
    Each left-out run is tested on all the photos of one value. The spread of those runs is what to
    expect of the next one.
  leave_out: farm
  variants:
    Left out: {}
    Usual splits: {overlay: none}

lesions:
  title: Whether EA-HFA's points fall on the disease
  faithfulness: true
  variants:
    Local scores: {local_scores: true, alpha: 0.05, pixel_loss: 0.5}
    Eq. 14 with labels: {local_scores: false, alpha: 0.4, pixel_loss: 0.5}
    Eq. 14 as printed: {local_scores: false, alpha: 0.4, pixel_loss: 0}
