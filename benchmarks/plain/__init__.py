"""The baselines: implementations that follow the guides of PyTorch, timm and Ray Tune."""
