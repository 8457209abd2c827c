"""EA-HFA, PLTransformer, and the timm and torchvision baselines."""
